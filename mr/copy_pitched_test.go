package mr_test

import (
	"context"
	"errors"
	"fmt"
	"image"
	"image/color"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func ExamplePitched() {
	ctx := context.Background()
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()
	s := must.Get(dev.NewStream())
	img := image.NewRGBA(image.Rect(0, 0, 1920, 1080))
	img.Set(100, 50, color.White)

	const width, height, pitch = 1920 * 4, 1080, 8192
	buf := must.Get(mr.Make[byte](device.New(dev), height*pitch, s))
	defer buf.Free()
	frame := must.Get(mr.PitchedOf(buf, width, height, pitch))
	must.Do(frame.Upload(ctx, img.Pix, img.Stride, s))
	corner, tile := must.Get(frame.Crop(0, 0, 32*4, 32)), must.Get(frame.Crop(100*4, 50, 32*4, 32))
	must.Do(mr.CopyPitched(corner, tile, s))

	must.Do(frame.Download(ctx, img.Pix, img.Stride, s))
	fmt.Println(img.At(0, 0))
	// Output: {255 255 255 255}
}

func rowsOf[T any, P mr.Pointer](t *testing.T, r mr.Range[T, P], width, height, pitch int) mr.Pitched[T, P] {
	t.Helper()
	p, err := mr.PitchedOf(r, width, height, pitch)
	require.NoError(t, err)
	return p
}

// checkPitchedCopies moves random rows from a slice to one buffer, to another, and to a slice. After each step it
// compares every element, padding included, with a model.
func checkPitchedCopies[D, S mr.Pointer](
	t *testing.T, to mr.MemoryResource[D], from mr.MemoryResource[S], s *mr.Stream,
) {
	t.Helper()
	const n = 60
	random := rand.New(rand.NewPCG(1, 2))
	noise := func() (values []uint16) {
		for range n {
			values = append(values, uint16(random.Uint32()))
		}
		return values
	}
	dst, src := buffer[uint16](t, to, n, nil), buffer[uint16](t, from, n, nil)
	for range 8 {
		width, height, start := random.IntN(5), 1+random.IntN(5), random.IntN(4)
		pitch := func() int { return width + random.IntN(2)*random.IntN(7) }
		values, pitches := [4][]uint16{noise(), noise(), noise(), noise()}, [4]int{pitch(), pitch(), pitch(), pitch()}
		require.NoError(t, src.Upload(t.Context(), values[1], nil))
		require.NoError(t, dst.Upload(t.Context(), values[2], nil))
		got := slices.Clone(values[3])
		for step := range 3 {
			for row := range height {
				copy(values[step+1][start+row*pitches[step+1]:][:width], values[step][start+row*pitches[step]:])
			}
		}
		srcRows := rowsOf(t, must.Get(src.Slice(start, n)), width, height, pitches[1])
		dstRows := rowsOf(t, must.Get(dst.Slice(start, n)), width, height, pitches[2])
		require.NoError(t, srcRows.Upload(t.Context(), values[0][start:], pitches[0], nil))
		require.NoError(t, mr.CopyPitched(dstRows, srcRows, s))
		require.NoError(t, dstRows.Download(t.Context(), got[start:], pitches[3], nil))
		require.Equal(t, values[1:], [][]uint16{contents(t, src, nil), contents(t, dst, nil), got},
			"%d by %d at pitches %v", width, height, pitches)
	}
}

func checkPitchedCopiesFrom[S mr.Pointer](t *testing.T, dev *mr.Device, from mr.MemoryResource[S]) {
	for _, s := range []*mr.Stream{nil, mrtest.Stream(t, dev)} {
		checkPitchedCopies(t, device.New(dev), from, s)
		checkPitchedCopies(t, pinned.New(dev), from, s)
		checkPitchedCopies(t, managed.New(dev), from, s)
		checkPitchedCopies(t, host.New(), from, s)
	}
}

func TestPitchedCopiesMoveOnlyTheRowsBetweenAllKinds(t *testing.T) {
	allKinds := func(t *testing.T, g testgpu.GPU) {
		dev := g.Device(0)
		checkPitchedCopiesFrom(t, dev, device.New(dev))
		checkPitchedCopiesFrom(t, dev, pinned.New(dev))
		checkPitchedCopiesFrom(t, dev, managed.New(dev))
		checkPitchedCopiesFrom(t, dev, host.New())
	}
	testgpu.Each(t, allKinds)
	t.Run("exclusive managed memory", func(t *testing.T) {
		g := testgpu.Sim(t, sim.Config{Platform: sim.Windows})
		defer g.Hold(g.Stream(0).Handle())() // which bars the CPU
		checkPitchedCopies(t, managed.New(g.Device(0)), host.New(), nil)
		checkPitchedCopies(t, host.New(), managed.New(g.Device(0)), nil)
	})
}

func TestPitchedCopiesGoBetweenDevices(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		to := must.Get(pool.NewPaged(g.Device(0), pool.Options{}))
		from := must.Get(pool.NewPaged(g.Device(1), pool.Options{}))
		t.Cleanup(func() { assert.NoError(t, errors.Join(to.Close(), from.Close())) })
		for _, s := range []*mr.Stream{nil, g.Stream(0), g.Stream(1)} {
			checkPitchedCopies(t, to, from, s)
		}
	})
}

// plainDriver is a back end whose devices have no pitched copies.
type plainDriver struct{ *sim.GPU }

type plainDevice struct {
	driver.Device
	linker driver.PeerLinker
}

func (d plainDriver) Open(ordinal int) (driver.Device, error) {
	opened, err := d.GPU.Open(ordinal)
	return &plainDevice{opened, opened.(driver.PeerLinker)}, err
}

func (d *plainDevice) EnablePeer(driver.Device) error { return driver.ErrUnsupported }

func (d *plainDevice) CopyPeer(
	dst driver.Addr, to driver.Device, src driver.Addr, from driver.Device, size int, s driver.Stream,
) error {
	return d.linker.CopyPeer(dst, to.(*plainDevice).Device, src, from.(*plainDevice).Device, size, s)
}

func TestPitchedCopiesGoRowByRowWhereTheDriverHasNone(t *testing.T) {
	gpu := sim.New(sim.Config{Devices: 2})
	first, second := must.Get(mr.OpenDriver(plainDriver{gpu}, 0)), must.Get(mr.OpenDriver(plainDriver{gpu}, 1))
	t.Cleanup(func() { assert.NoError(t, errors.Join(first.Close(), second.Close())) })
	checkPitchedCopies(t, device.New(first), device.New(first), nil)
	checkPitchedCopies(t, device.New(first), device.New(second), nil)
	assert.NoError(t, gpu.Err())
	assert.Zero(t, gpu.CallsTo(sim.CallCopyPitched)+gpu.CallsTo(sim.CallCopyPeerPitched))
}

// copyCalls counts the calls of every kind that move bytes.
func copyCalls(g testgpu.GPU) (n int) {
	if g.Fake != nil {
		for _, symbol := range []string{"cuMemcpyAsync", "cuMemcpy2DAsync_v2", "hipMemcpyAsync", "hipMemcpy2DAsync"} {
			n += g.Fake.CallsTo(symbol)
		}
		return n
	}
	for _, c := range []sim.Call{
		sim.CallCopy, sim.CallRead, sim.CallWrite, sim.CallCopyPitched, sim.CallReadPitched, sim.CallWritePitched,
	} {
		n += g.Sim.CallsTo(c)
	}
	return n
}

func TestAFrameTakesOneCopyCall(t *testing.T) {
	const width, height, pitch = 1920 * 4, 1080, 8192
	oneCallEach := func(t *testing.T, g testgpu.GPU) {
		dev, s, pix := g.Device(0), g.Stream(0), make([]byte, width*height)
		frame := rowsOf(t, buffer[byte](t, device.New(dev), height*pitch, s), width, height, pitch)
		staged := rowsOf(t, buffer[byte](t, pinned.New(dev), height*width, s), width, height, width)
		pix[len(pix)-1] = 7
		require.NoError(t, frame.Upload(t.Context(), pix, width, s))
		assert.Equal(t, 1, copyCalls(g))
		require.NoError(t, mr.CopyPitched(staged, frame, s))
		assert.Equal(t, 2, copyCalls(g))
		clear(pix)
		require.NoError(t, frame.Download(t.Context(), pix, width, s))
		assert.Equal(t, 3, copyCalls(g))
		assert.Equal(t, []byte{7, 7}, []byte{pix[len(pix)-1], mr.Elements(staged.View())[len(pix)-1]})
	}
	t.Run("sim", func(t *testing.T) { oneCallEach(t, testgpu.Sim(t, sim.Config{})) })
	testgpu.EachFake(t, oneCallEach)
}

func TestContiguousRowsAreAPlainCopy(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	a, b := buffer[int64](t, device.New(dev), 12, nil), buffer[int64](t, device.New(dev), 12, nil)
	require.NoError(t, mr.CopyPitched(rowsOf(t, a, 3, 4, 3), rowsOf(t, b, 3, 4, 3), nil))
	require.NoError(t, mr.CopyPitched(rowsOf(t, a, 12, 1, math.MaxInt), rowsOf(t, b, 12, 1, 13), nil))
	assert.Equal(t, 2, gpu.CallsTo(sim.CallCopy))
	assert.Zero(t, gpu.CallsTo(sim.CallCopyPitched))
}

func TestRowsOfOneBufferMayInterleaveButNotOverlap(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		s := g.Stream(0)
		buf := buffer[byte](t, device.New(g.Device(0)), 12, s)
		require.NoError(t, buf.Upload(t.Context(), []byte("abcdefghijkl"), s))
		whole := rowsOf(t, buf, 4, 3, 4)
		left, middle := must.Get(whole.Crop(0, 0, 2, 2)), must.Get(whole.Crop(1, 1, 2, 2))
		right := must.Get(whole.Crop(2, 1, 2, 2))
		assert.ErrorIs(t, mr.CopyPitched(middle, left, s), mr.ErrInvalidLayout)
		require.NoError(t, mr.CopyPitched(right, left, s))
		assert.Equal(t, "abcdefabijef", string(contents(t, buf, s)))
	})
}

func TestBadPitchedShapesAreRefused(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	buf := buffer[int32](t, device.New(dev), 13, nil)
	rows, calls := rowsOf(t, buf, 3, 3, 5), gpu.Calls() // the last row has no padding
	errOf := func(_ mr.Pitched[int32, device.Ptr], err error) error { return err }
	for says, errs := range map[string][]error{
		"do not fit": {
			errOf(mr.PitchedOf(buf, 4, 3, 5)), errOf(mr.PitchedOf(buf, 1, 5, 1<<62)),
			rows.Upload(t.Context(), make([]int32, 8), 3, nil),
			rows.Download(t.Context(), make([]int32, 99), math.MaxInt, nil),
		},
		"less than the width": {errOf(mr.PitchedOf(buf, 3, 3, 2)), rows.Upload(t.Context(), make([]int32, 9), -3, nil)},
		"there cannot be":     {errOf(mr.PitchedOf(buf, -1, 3, 5)), errOf(mr.PitchedOf(buf, 3, -1, 5))},
		"are outside": {
			errOf(rows.Crop(1, 0, 3, 1)), errOf(rows.Crop(0, 3, 1, 1)), errOf(rows.Crop(-1, 0, 1, 1)),
			errOf(rows.Crop(math.MaxInt, 0, math.MaxInt, 1)),
		},
		"cannot copy 3 by 2": {mr.CopyPitched(rowsOf(t, buf, 2, 3, 2), rowsOf(t, buf, 3, 2, 3), nil)},
	} {
		for _, err := range errs {
			assert.ErrorIs(t, err, mr.ErrInvalidLayout)
			assert.ErrorContains(t, err, says)
		}
	}
	assert.NoError(t, mr.CopyPitched(must.Get(rows.Crop(3, 3, 0, 0)), mr.Pitched[int32, pinned.Ptr]{}, nil))
	nothing := buffer[struct{}](t, device.New(dev), 20, nil)
	assert.NoError(t, mr.CopyPitched(rowsOf(t, nothing, 2, 2, 3), rowsOf(t, nothing, 2, 2, 9), nil))
	assert.Equal(t, calls, gpu.Calls())

	other, _ := mrtest.Device(t)
	foreign := rowsOf(t, buffer[int32](t, device.New(other), 9, nil), 3, 3, 3)
	assert.ErrorIs(t, mr.CopyPitched(foreign, rows, nil), mr.ErrWrongDevice)
	require.NoError(t, buf.Free())
	assert.ErrorIs(t, rows.Download(t.Context(), make([]int32, 9), 3, nil), mr.ErrClosed)
	assert.ErrorIs(t, errOf(rows.Crop(0, 0, 1, 1)), mr.ErrClosed)
}

func TestAFreeFollowsAPitchedCopy(t *testing.T) {
	g := testgpu.Sim(t, sim.Config{})
	home, other, r := g.Stream(0), g.Stream(0), newLazy(t, device.New(g.Device(0)))
	dst, src := buffer[byte](t, r, 8, home), buffer[byte](t, r, 8, home)
	release := g.Hold(other.Handle())
	require.NoError(t, mr.CopyPitched(rowsOf(t, dst, 2, 2, 4), rowsOf(t, src, 2, 2, 3), other))
	require.NoError(t, dst.Free())
	require.NoError(t, src.Free())
	assert.Equal(t, []bool{false, false}, []bool{done(t, r.fences[0]), done(t, r.fences[1])})
	release()
}

func TestPitchedCopiesAreCaptured(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		s := g.Stream(0)
		for _, from := range []*mr.Device{g.Device(0), g.Device(1)} {
			dst, src := buffer[byte](t, device.New(g.Device(0)), 5, nil), buffer[byte](t, device.New(from), 4, nil)
			require.NoError(t, dst.Fill('.', nil))
			graph, err := s.Capture(func() error {
				return mr.CopyPitched(rowsOf(t, dst, 2, 2, 3), rowsOf(t, src, 2, 2, 2), s)
			})
			require.NoError(t, err)
			require.NoError(t, src.Upload(t.Context(), []byte("abcd"), nil))
			require.NoError(t, graph.Launch(s))
			assert.Equal(t, "ab.cd", string(contents(t, dst, s)))
			require.NoError(t, graph.Close())
		}
	})
}

func TestPaddingThatAGraphOverwroteIsNeitherReadNorWritten(t *testing.T) {
	dev, _ := mrtest.Device(t)
	s, private := mrtest.Stream(t, dev), must.Get(pool.NewPrivate(device.New(dev), pool.PrivateOptions{}))
	t.Cleanup(func() { assert.NoError(t, private.Close()) })
	var out *mr.Buffer[byte, device.Ptr]
	capture := func(then func() error) *mr.Graph {
		graph, err := s.Capture(func() error { out = buffer[byte](t, private, 8, s); return then() })
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, graph.Close()) })
		return graph
	}
	overwriter := capture(func() error { return out.Free() })
	capture(func() error { return nil }) // out now lies in the first graph's scratch
	require.NoError(t, overwriter.Launch(s))

	rows, got := rowsOf(t, out, 2, 3, 3), make([]byte, 6)
	require.NoError(t, must.Get(rows.Crop(0, 1, 2, 2)).Upload(t.Context(), []byte("cdef"), 2, s))
	assert.ErrorIs(t, rows.Download(t.Context(), got, 2, s), mr.ErrOverwritten, "the first row")
	require.NoError(t, must.Get(out.Slice(0, 2)).Fill('a', s))
	require.NoError(t, rows.Download(t.Context(), got, 2, s))
	assert.Equal(t, "aacdef", string(got))
	_, err := out.At(t.Context(), 5, s)
	assert.ErrorIs(t, err, mr.ErrOverwritten, "the padding")
}
