package metal_test

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/metal"
)

// checkRows writes, copies and reads rows at an offset, and compares every byte with a model after each step.
func (r *rig) checkRows(kind driver.Kind, offset, width, height int, pitches [4]int) {
	r.t.Helper()
	var want [4][]byte
	for i, pitch := range pitches {
		want[i] = noise(offset+(height-1)*pitch+width, byte(i))
	}
	x, y, got := r.alloc(kind, len(want[1])), r.alloc(kind, len(want[2])), bytes.Clone(want[3])
	r.ok(r.Write(x, want[1]))
	r.ok(r.Write(y, want[2]))
	var shapes [3]driver.Rows
	for i := range shapes {
		shapes[i] = driver.Rows{Width: width, Height: height, DstPitch: pitches[i+1], SrcPitch: pitches[i]}
		for row := range height {
			copy(want[i+1][offset+row*pitches[i+1]:][:width], want[i][offset+row*pitches[i]:])
		}
	}
	copier, at := r.Device.(driver.PitchedCopier), driver.Addr(offset)
	r.ok(copier.WritePitched(x+at, want[0][offset:], shapes[0]))
	r.ok(copier.CopyPitched(y+at, x+at, shapes[1], 0))
	r.finish(0)
	r.ok(copier.ReadPitched(got[offset:], y+at, shapes[2]))
	for i, got := range [][]byte{r.read(x, len(want[1])), r.read(y, len(want[2])), got} {
		require.True(r.t, bytes.Equal(want[i+1], got), "%v memory at %d: %+v", kind, offset, shapes[i])
	}
	r.ok(r.Free(kind, x))
	r.ok(r.Free(kind, y))
}

func TestPitchedCopiesTouchOnlyTheirRows(t *testing.T) {
	r, random := newRig(t, nil), rand.New(rand.NewPCG(1, 2))
	for round := range 40 {
		unit := []int{1, 4}[round%2]
		width := unit * (1 + random.IntN(9))
		pitch := func() int { return width + unit*random.IntN(4) }
		kind := []driver.Kind{driver.DeviceMemory, driver.PinnedMemory}[round/2%2]
		r.checkRows(kind, unit*random.IntN(4), width, 1+random.IntN(9), [4]int{pitch(), pitch(), pitch(), pitch()})
	}
}

func TestPitchedTransfersMayExceedTheStagingBuffer(t *testing.T) {
	r := newRig(t, nil)
	copier := r.Device.(driver.PitchedCopier)
	// The race detector is slow to watch this much of Go's heap.
	const size = 2*metal.StagingLimit + 64
	host := raw.Slice[byte](r.alloc(driver.PinnedMemory, size), size)
	for width, height := range map[int]int{6 * mib: 3, metal.StagingLimit + 4: 2} {
		x, pitch := r.alloc(driver.DeviceMemory, size), width+8
		for row := range height {
			host[(row+1)*width-1] = byte(1 + row)
		}
		r.ok(copier.WritePitched(x, host, driver.Rows{Width: width, Height: height, DstPitch: pitch, SrcPitch: width}))
		back := driver.Rows{Width: width, Height: height, DstPitch: width + 4, SrcPitch: pitch}
		r.ok(copier.ReadPitched(host, x, back))
		for row := range height {
			assert.Equal(t, []byte{byte(1 + row), 0}, r.read(x+driver.Addr(row*pitch+width-1), 2))
			assert.EqualValues(t, 1+row, host[row*(width+4)+width-1])
		}
	}
}

func TestAFrameIsOneDispatch(t *testing.T) {
	r := newRig(t, nil)
	frame := driver.Rows{Width: 1920 * 4, Height: 1080, DstPitch: 8192, SrcPitch: 1920 * 4}
	x, y := r.alloc(driver.DeviceMemory, 9*mib), r.alloc(driver.PinnedMemory, 8*mib)
	copier := r.Device.(driver.PitchedCopier)
	r.ok(copier.WritePitched(x, make([]byte, 8*mib), frame))
	assert.Equal(t, []int{1, 1}, []int{r.fake.Calls("endEncoding"), r.fake.Calls("commandBuffer")})
	r.ok(copier.CopyPitched(x, y, frame, 0))
	assert.Equal(t, []int{2, 2}, []int{r.fake.Calls("endEncoding"), r.fake.Calls("commandBuffer")})
}

func TestBadRowsNeverReachMetal(t *testing.T) {
	r := newRig(t, nil)
	x, copier := r.alloc(driver.DeviceMemory, 256), r.Device.(driver.PitchedCopier)
	shape := driver.Rows{Width: 4, Height: 2, DstPitch: 8, SrcPitch: 8}
	for _, err := range []error{
		copier.CopyPitched(x, x+8, shape, 0), copier.CopyPitched(x+248, x, shape, 0),
		copier.CopyPitched(x, x+248, shape, 0), copier.ReadPitched(make([]byte, 12), x+248, shape),
	} {
		assert.ErrorIs(t, err, driver.ErrInvalidPointer)
	}
	assert.ErrorIs(t, copier.WritePitched(x, make([]byte, 11), shape), driver.ErrInvalidLayout)
	assert.ErrorIs(t, copier.CopyPitched(x, x, driver.Rows{Width: -1}, 0), driver.ErrInvalidLayout)
	assert.Zero(t, r.fake.Calls("endEncoding"))
}
