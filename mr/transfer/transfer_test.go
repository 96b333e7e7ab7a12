package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/transfer"
)

func TestMain(m *testing.M) { testgpu.Main(m) }

const (
	chunk = 256 << 10
	large = 6*chunk + 100 // it goes round the ring, and its last chunk is short
)

var none transfer.Options

// A fileFunc is both a reader and a writer.
type fileFunc func(p []byte, offset int64) (int, error)

func (f fileFunc) ReadAt(p []byte, offset int64) (int, error)  { return f(p, offset) }
func (f fileFunc) WriteAt(p []byte, offset int64) (int, error) { return f(p, offset) }

func complete(p []byte, _ int64) (int, error) { return len(p), nil }

func writeTo(file []byte) fileFunc {
	return func(p []byte, offset int64) (int, error) { return copy(file[offset:], p), nil }
}

var noise = sync.OnceValue(func() []byte {
	data := make([]byte, 2*large)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

type buffer = *mr.Buffer[byte, device.Ptr]

// A direction is Load or Save, with the arguments of both in one order.
type direction func(context.Context, buffer, fileFunc, int64, *mr.Stream, transfer.Options) error

func load(ctx context.Context, b buffer, f fileFunc, offset int64, s *mr.Stream, opts transfer.Options) error {
	return transfer.Load(ctx, b, f, offset, s, opts)
}

func save(ctx context.Context, b buffer, f fileFunc, offset int64, s *mr.Stream, opts transfer.Options) error {
	return transfer.Save(ctx, f, offset, b, s, opts)
}

func bothWays(t *testing.T, test func(t *testing.T, move direction)) {
	t.Run("load", func(t *testing.T) { test(t, load) })
	t.Run("save", func(t *testing.T) { test(t, save) })
}

type rig struct {
	dev *mr.Device
	gpu *sim.GPU
	s   *mr.Stream
	buf buffer
}

func newRig(t testing.TB, config sim.Config, size int) rig {
	devs, gpu := mrtest.Devices(t, config)
	s := mrtest.Stream(t, devs[0])
	buf := must.Get(mr.Make[byte](device.New(devs[0]), size, s))
	t.Cleanup(func() {
		gpu.ReleaseAll()
		assert.NoError(t, buf.Free())
	})
	return rig{devs[0], gpu, s, buf}
}

// roundTrip loads and saves all of a buffer but its two end elements.
func roundTrip[T any, P mr.Pointer](t *testing.T, r mr.MemoryResource[P], n int, s *mr.Stream) {
	const offset = 13
	buf := must.Get(mr.Make[T](r, n+2, s))
	defer buf.Free()
	require.NoError(t, buf.Upload(t.Context(), make([]T, n+2), s))
	view := must.Get(buf.Slice(1, n+1))
	file, margin := noise()[:offset+view.Size()], make([]byte, view.Size()/n)
	var reports []int
	opts := transfer.Options{Progress: func(done, total int) {
		assert.Equal(t, view.Size(), total)
		reports = append(reports, done)
	}}

	require.NoError(t, transfer.Load(t.Context(), view, bytes.NewReader(file), offset, s, opts))
	loaded := make([]T, n+2)
	require.NoError(t, buf.Download(t.Context(), loaded, s))
	assert.True(t, bytes.Equal(slices.Concat(margin, file[offset:], margin), raw.Bytes(loaded)), "the loaded bytes")
	assert.IsIncreasing(t, reports)
	assert.Equal(t, view.Size(), reports[len(reports)-1])

	saved, loadReports := make([]byte, len(file)), reports
	reports = nil
	require.NoError(t, transfer.Save(t.Context(), writeTo(saved), offset, view, s, opts))
	assert.True(t, bytes.Equal(slices.Concat(make([]byte, offset), file[offset:]), saved), "the saved bytes")
	assert.Equal(t, loadReports, reports)
}

func TestEveryKindAndElementTypeComesBackUnchanged(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		dev := g.Device(0)
		for _, s := range []*mr.Stream{g.Stream(0), nil} {
			roundTrip[[7]byte](t, device.New(dev), large/7, s)
			roundTrip[float32](t, device.New(dev), 5, s)
			roundTrip[uint16](t, pinned.New(dev), chunk/2+1, s)
			roundTrip[uint64](t, managed.New(dev), chunk/8+1, s)
			roundTrip[[3]byte](t, host.New(), chunk/3+1, s)
		}
		roundTrip[[chunk + 1]byte](t, device.New(dev), 2, nil)
	})
}

func TestOnlyLargeTransfersThatTheCPUCannotMakeUseARing(t *testing.T) {
	dev, _ := mrtest.Device(t)
	opts := transfer.Options{Pinned: adapt.Limit(pinned.New(dev), 1)}
	shared := must.Get(mr.Make[byte](managed.New(dev), large, nil))
	defer shared.Free()
	own := must.Get(mr.Make[byte](device.New(dev), large, nil))
	defer own.Free()
	assert.NoError(t, transfer.Load(t.Context(), shared, fileFunc(complete), 0, nil, opts))
	assert.NoError(t, transfer.Load(t.Context(), must.Get(own.Slice(0, chunk)), fileFunc(complete), 0, nil, opts))
	assert.ErrorIs(t, transfer.Load(t.Context(), own, fileFunc(complete), 0, nil, opts), mr.ErrOutOfMemory)
}

func TestTheCPUKeepsOffManagedMemoryThatKernelsBar(t *testing.T) {
	r := newRig(t, sim.Config{Platform: sim.Windows}, 0)
	buf := must.Get(mr.Make[byte](managed.New(r.dev), 2*chunk, r.s))
	defer buf.Free()
	release := r.gpu.Hold(mrtest.Stream(t, r.dev).Handle())
	defer release()
	saved := make([]byte, buf.Len())
	require.NoError(t, transfer.Load(t.Context(), buf, bytes.NewReader(noise()), 0, r.s, none))
	require.NoError(t, transfer.Save(t.Context(), writeTo(saved), 0, buf, r.s, none))
	assert.True(t, bytes.Equal(noise()[:len(saved)], saved))
}

func TestAFailureOfTheFileNamesItsOffset(t *testing.T) {
	errDisk := errors.New("the disk is gone")
	for _, size := range []int{1000, large} {
		r, end := newRig(t, sim.Config{}, size), int64(size-150)
		endingWith := func(err error) fileFunc {
			return func(p []byte, offset int64) (int, error) {
				if left := int(end - offset); left < len(p) {
					return left, err
				}
				return len(p), nil
			}
		}
		for _, c := range []struct {
			move        direction
			verb        string
			given, want error
		}{
			{load, "reading", io.EOF, io.ErrUnexpectedEOF},
			{load, "reading", nil, io.ErrUnexpectedEOF},
			{load, "reading", errDisk, errDisk},
			{save, "writing", nil, io.ErrShortWrite},
			{save, "writing", errDisk, errDisk},
		} {
			err := c.move(t.Context(), r.buf, endingWith(c.given), 7, r.s, none)
			assert.ErrorIs(t, err, c.want)
			assert.ErrorContains(t, err, fmt.Sprintf("%s at offset %d:", c.verb, end))
		}
		whole := func(err error) fileFunc { return func(p []byte, _ int64) (int, error) { return len(p), err } }
		assert.NoError(t, load(t.Context(), r.buf, whole(io.EOF), 0, r.s, none))
		assert.ErrorIs(t, load(t.Context(), r.buf, whole(errDisk), 0, r.s, none), errDisk)
	}
}

func TestBadInputLeavesTheFileAlone(t *testing.T) {
	untouched := fileFunc(func([]byte, int64) (int, error) { panic("the file was touched") })
	bothWays(t, func(t *testing.T, move direction) {
		r, ctx := newRig(t, sim.Config{Devices: 2}, large), t.Context()
		assert.NoError(t, move(ctx, nil, untouched, 0, r.s, none))
		assert.ErrorIs(t, move(ctx, r.buf, untouched, -1, r.s, none), mr.ErrInvalidLayout)
		assert.ErrorIs(t, move(ctx, r.buf, untouched, math.MaxInt64-5, r.s, none), mr.ErrInvalidLayout)

		other := must.Get(mr.OpenDriver(r.gpu, 1))
		defer other.Close()
		assert.ErrorIs(t, move(ctx, r.buf, untouched, 0, mrtest.Stream(t, other), none), mr.ErrWrongDevice)
		graph := must.Get(r.s.Capture(func() error {
			assert.ErrorIs(t, move(ctx, r.buf, untouched, 0, r.s, none), mr.ErrCapturing)
			return nil
		}))
		require.NoError(t, graph.Close())

		cancelled, cancel := context.WithCancel(ctx)
		cancel()
		assert.ErrorIs(t, move(cancelled, r.buf, untouched, 0, r.s, none), context.Canceled)
		require.NoError(t, r.buf.Free())
		assert.ErrorIs(t, move(ctx, r.buf, untouched, 0, r.s, none), mr.ErrClosed)
	})
	var empty mr.View[byte, device.Ptr]
	assert.ErrorContains(t, transfer.Load(t.Context(), empty, nil, 0, nil, none), "reader is nil")
	assert.ErrorContains(t, transfer.Save(t.Context(), nil, 0, empty, nil, none), "writer is nil")
	assert.NoError(t, transfer.Load[byte, device.Ptr](t.Context(), nil, untouched, 0, nil, none))
}

// cancelOnWait returns a context that ends as soon as someone blocks on it.
func cancelOnWait(t *testing.T) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	return impatient{ctx, cancel}
}

type impatient struct {
	context.Context
	cancel func()
}

func (c impatient) Done() <-chan struct{} {
	c.cancel()
	return c.Context.Done()
}

func TestEarlierWorkIsAwaited(t *testing.T) {
	r := newRig(t, sim.Config{}, large)
	visible := must.Get(mr.Make[byte](pinned.New(r.dev), large, r.s))
	defer visible.Free()
	defer r.gpu.Hold(r.s.Handle())()
	for _, s := range []*mr.Stream{r.s, nil} {
		assert.ErrorIs(t, transfer.Load(cancelOnWait(t), r.buf, fileFunc(complete), 0, s, none), context.Canceled)
		assert.ErrorIs(t, transfer.Save(cancelOnWait(t), fileFunc(complete), 0, visible, s, none), context.Canceled)
	}
}

func TestCancellingUnderAHeldStreamKeepsTheRingForItsCopies(t *testing.T) {
	for _, freeWaits := range []bool{false, true} {
		for _, source := range []string{"default", "plain", "pool"} {
			r, opts := newRig(t, sim.Config{FreeWaits: freeWaits}, large), none
			p := must.Get(pool.New(pinned.New(r.dev), pool.Options{}))
			opts.Pinned = map[string]mr.MemoryResource[pinned.Ptr]{"plain": pinned.New(r.dev), "pool": p}[source]
			ctx, cancel := context.WithCancel(t.Context())
			var release func()
			// All four reads come before any copy has run, so this shows that the two overlap as well.
			err := load(ctx, r.buf, func(p []byte, offset int64) (int, error) {
				switch offset {
				case 0:
					release = r.gpu.Hold(r.s.Handle())
				case 3 * chunk:
					go cancel()
				}
				assert.Less(t, offset, int64(4*chunk), "a slot was reused under its copy")
				return copy(p, noise()[offset:]), nil
			}, 0, r.s, opts)
			require.ErrorIs(t, err, context.Canceled)
			cancel()

			// Another transfer must not be given the same ring.
			second := must.Get(mr.Make[byte](device.New(r.dev), large, nil))
			ctx, cancel = context.WithCancel(t.Context())
			opts.Progress = func(done, total int) {
				if done == total { // or it would wait for a free that waits for the held stream
					cancel()
				}
			}
			require.NoError(t, transfer.Load(ctx, second, bytes.NewReader(make([]byte, large)), 0, nil, opts))
			cancel()
			release()
			got := make([]byte, large)
			require.NoError(t, r.buf.Download(t.Context(), got, r.s))
			assert.True(t, bytes.Equal(noise()[:4*chunk], got[:4*chunk]), source)
			require.NoError(t, errors.Join(second.Free(), p.Close(), r.dev.Close()))
			assert.Zero(t, r.gpu.Live().HostBytes, source)
		}
	}
}

func TestACancelledSaveWritesNoMore(t *testing.T) {
	for _, last := range []int{2, 6} { // before and after the last copy has been queued
		r, writes := newRig(t, sim.Config{}, large), 0
		ctx, cancel := context.WithCancel(t.Context())
		assert.ErrorIs(t, save(ctx, r.buf, func(p []byte, _ int64) (int, error) {
			if writes++; writes == last {
				assert.NoError(t, r.s.Synchronize(ctx))
				r.gpu.Hold(r.s.Handle())
				cancel()
			}
			return len(p), nil
		}, 0, r.s, none), context.Canceled)
		assert.Equal(t, last, writes)
		cancel()
	}
}

func TestABusyDeviceNeitherDelaysTransfersNorCollectsRings(t *testing.T) {
	testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
		s := g.Stream(0)
		buf := must.Get(mr.Make[byte](device.New(g.Device(0)), 2*chunk, s))
		defer buf.Free()
		defer g.Hold(g.Stream(0).Handle())()
		require.NoError(t, load(t.Context(), buf, complete, 0, s, none))
	})
	r := newRig(t, sim.Config{FreeWaits: true}, 2*chunk)
	r.gpu.Hold(mrtest.Stream(t, r.dev).Handle())
	before := r.gpu.CallsTo(sim.CallAlloc)
	for range 10 {
		require.NoError(t, load(t.Context(), r.buf, complete, 0, r.s, none))
	}
	assert.Equal(t, 1, r.gpu.CallsTo(sim.CallAlloc)-before)
}

func TestRingsOfRisingSizesDoNotPileUpOnABusyDevice(t *testing.T) {
	r := newRig(t, sim.Config{FreeWaits: true}, 128<<20)
	r.gpu.Hold(mrtest.Stream(t, r.dev).Handle())
	for size := 8 << 20; size <= r.buf.Len(); size += 8 << 20 {
		// The ring is there by the first read.
		err := transfer.Load(t.Context(), must.Get(r.buf.Slice(0, size)), bytes.NewReader(nil), 0, r.s, none)
		require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	}
	assert.LessOrEqual(t, r.gpu.Live().HostBytes, 32<<20)
}

func TestTheCallersResourceHasItsRingBackOnReturn(t *testing.T) {
	r := newRig(t, sim.Config{FreeWaits: true}, 2*chunk)
	for range 10 {
		require.NoError(t, load(t.Context(), r.buf, complete, 0, r.s, transfer.Options{Pinned: pinned.New(r.dev)}))
		require.Zero(t, r.gpu.Live().HostBytes)
	}
}

func TestAPanicLeaksNothing(t *testing.T) {
	bothWays(t, func(t *testing.T, move direction) {
		r := newRig(t, sim.Config{}, large)
		for _, s := range []*mr.Stream{r.s, nil} {
			assert.PanicsWithValue(t, "file", func() {
				_ = move(t.Context(), r.buf, func(p []byte, offset int64) (int, error) {
					if offset > chunk {
						panic("file")
					}
					return len(p), nil
				}, 0, s, none)
			})
			assert.PanicsWithValue(t, "progress", func() {
				opts := transfer.Options{Progress: func(int, int) { panic("progress") }}
				_ = move(t.Context(), r.buf, complete, 0, s, opts)
			})
		}
		assert.Equal(t, 1, r.gpu.Live().Streams)
		require.NoError(t, r.dev.Close())
		assert.Zero(t, r.gpu.Live().HostBytes)
	})
}

func TestHostMemoryDoesNotGrowWithTheFile(t *testing.T) {
	// The simulator keeps bytes that are all alike in no memory, and the reader sees to it that they are.
	r := newRig(t, sim.Config{}, 256<<20)
	var before, after runtime.MemStats
	pinnedPeak := 0
	runtime.ReadMemStats(&before)
	require.NoError(t, load(t.Context(), r.buf, func(p []byte, _ int64) (int, error) {
		pinnedPeak = max(pinnedPeak, r.gpu.Live().HostBytes)
		clear(p)
		return len(p), nil
	}, 0, r.s, none))
	runtime.ReadMemStats(&after)
	t.Logf("%d bytes pinned, %d allocated by Go", pinnedPeak, after.TotalAlloc-before.TotalAlloc)
	assert.Equal(t, 16<<20, pinnedPeak)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(8<<20))
}
