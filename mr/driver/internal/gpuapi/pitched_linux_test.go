package gpuapi_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/mr/driver"
)

var threeRows = driver.Rows{Width: 2, Height: 3, DstPitch: 3, SrcPitch: 2}

func (r rig) pitchedSymbol() string { return pick(r.flavour, "cuMemcpy2DAsync_v2", "hipMemcpy2DAsync") }

func (r rig) plainSymbol() string { return pick(r.flavour, "cuMemcpyAsync", "hipMemcpyAsync") }

func TestAPitchBeyondTheDevicesMaximumGoesRowByRow(t *testing.T) {
	eachFlavour(t, func(t *testing.T, flavour fakegpu.Flavour) {
		r := newRig(t, flavour, fakegpu.Config{Attributes: map[int]int{pick(flavour, 11, 58): 2}})
		x := r.alloc(driver.DeviceMemory, 8)
		r.ok(r.WritePitched(x, []byte("abcdef"), threeRows))
		assert.Zero(t, r.fake.CallsTo(r.pitchedSymbol()))
		assert.Equal(t, "ab\xa5cd\xa5ef", string(r.read(x, 8)))
	})
}

func TestARefusedPitchedCopyIsHalved(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		x := r.alloc(driver.DeviceMemory, 8)
		r.fake.Fail(fakegpu.Fault{Call: r.pitchedSymbol(), Code: 1})
		r.ok(r.WritePitched(x, []byte("abcdef"), threeRows))
		assert.Equal(t, 2, r.fake.CallsTo(r.pitchedSymbol()))
		assert.Equal(t, "ab\xa5cd\xa5ef", string(r.read(x, 8)))
	})
}

func TestAPitchedReadThatFailsHalfWayWaitsForItsRows(t *testing.T) {
	r := newRig(t, fakegpu.CUDA, fakegpu.Config{Attributes: map[int]int{11: 2}})
	x, got := r.alloc(driver.DeviceMemory, 6), []byte("........")
	r.fake.Fail(fakegpu.Fault{Call: r.plainSymbol(), Nth: 2})
	assert.ErrorIs(t, r.ReadPitched(got, x, threeRows), driver.ErrOutOfMemory)
	assert.Equal(t, "\xa5\xa5......", string(got))
}

func TestRowsOverSeveralMappingsTakeFewCalls(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		const page, pages = 2 * mib, 4
		base := must(r.Reserve(pages*page, 0))(t)
		t.Cleanup(func() { r.ok(r.Unreserve(base, pages*page)) })
		for at := base; at < base+pages*page; at += page {
			p := must(r.NewPage(page, false))(t)
			r.ok(r.Map(at, page, p))
			t.Cleanup(func() { r.ok(r.Unmap(at, page)); r.ok(r.ReleasePage(p)) })
		}
		r.ok(r.Grant(base, pages*page, 0))
		frame := driver.Rows{Width: 4000, Height: 1080, DstPitch: 7680, SrcPitch: 4000}
		sent := make([]byte, frame.Width*frame.Height)
		for row := range frame.Height {
			sent[(row+1)*frame.Width-1] = byte(row)
		}
		r.ok(r.WritePitched(base, sent, frame))
		assert.LessOrEqual(t, r.fake.CallsTo(r.pitchedSymbol())+r.fake.CallsTo(r.plainSymbol()), pick(r.flavour, 1, 60))
		for row := range frame.Height {
			assert.Equal(t, []byte{0, byte(row), fakegpu.Junk}, r.read(base+driver.Addr(row*7680+3998), 3))
		}
	})
}

func TestBadShapesNeverReachTheDriver(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		x := r.alloc(driver.DeviceMemory, 8)
		calls := r.fake.Calls()
		assert.ErrorIs(t, r.CopyPitched(x, x, driver.Rows{Width: 2, Height: 2}, 0), driver.ErrInvalidLayout)
		assert.ErrorIs(t, r.ReadPitched(make([]byte, 7), x, threeRows), driver.ErrInvalidLayout)
		assert.ErrorIs(t, r.WritePitched(x, make([]byte, 5), threeRows), driver.ErrInvalidLayout)
		r.ok(r.CopyPitched(0, 0, driver.Rows{Height: 5}, 0))
		r.ok(r.ReadPitched(nil, 0, driver.Rows{}))
		assert.Equal(t, calls, r.fake.Calls())
	})
}
