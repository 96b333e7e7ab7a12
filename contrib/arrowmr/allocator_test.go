package arrowmr_test

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"unsafe"

	"github.com/apache/arrow-go/v18/arrow/memory"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/arrowmr"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

const capacity = 1 << 20

// newPool returns a pool that fails the test if a block is left live.
func newPool[P mr.Pointer](t *testing.T, upstream mr.MemoryResource[P], maxSize int) *pool.Pool[P] {
	p := must.Get(pool.New(upstream, pool.Options{MaxSize: maxSize}))
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

func pinnedPool(t *testing.T) *pool.Pool[pinned.Ptr] {
	dev, _ := mrtest.Device(t)
	return newPool(t, pinned.New(dev), capacity)
}

// newAllocator returns an allocator that fails the test if a free fails.
func newAllocator[P mr.HostPointer](t *testing.T, r mr.MemoryResource[P], o arrowmr.Options) *arrowmr.Allocator[P] {
	a := must.Get(arrowmr.New(r, o))
	t.Cleanup(func() { assert.NoError(t, a.Err()) })
	return a
}

func checked(t *testing.T, a memory.Allocator) memory.Allocator {
	c := memory.NewCheckedAllocator(a)
	t.Cleanup(func() { c.AssertSize(t, 0) })
	return c
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

func repeat(value byte, n int) []byte { return bytes.Repeat([]byte{value}, n) }

func fill(b []byte, value byte) []byte {
	copy(b, repeat(value, len(b)))
	return b
}

// panicOf returns the error that f panics with.
func panicOf(f func()) (err error) {
	defer func() { err, _ = recover().(error) }()
	f()
	return nil
}

func TestSlicesAreAlignedAndZeroedAndKeepTheirContents(t *testing.T) {
	p := pinnedPool(t)
	mem := checked(t, newAllocator(t, p, arrowmr.Options{}))
	expect := func(b, prefix []byte, size int) {
		t.Helper()
		assert.Zero(t, address(b)%64)
		assert.Equal(t, size, cap(b), "append must not reach the neighbour")
		require.Equal(t, append(bytes.Clone(prefix), make([]byte, size-len(prefix))...), b)
	}

	dirty := fill(mem.Allocate(100), 0xFF)
	mem.Free(dirty)
	b := mem.Allocate(100)
	require.Equal(t, address(dirty), address(b))
	expect(b, nil, 100)

	for i := range b {
		b[i] = byte(i + 1)
	}
	pattern := bytes.Clone(b)
	b = mem.Reallocate(5000, b)
	expect(b, pattern, 5000)
	fill(b[100:], 0xFF)
	b = mem.Reallocate(10, b)
	expect(b, pattern[:10], 10)
	b = mem.Reallocate(100, b)
	expect(b, pattern[:10], 100)
	b = mem.Reallocate(100, mem.Reallocate(10, fill(b, 0xFF))) // this shrink stays in place
	expect(b, repeat(0xFF, 10), 100)
	assert.Empty(t, mem.Reallocate(0, b))

	b = mem.Reallocate(64, nil)
	expect(b, nil, 64)
	mem.Free(b)
	mem.Free(nil)
	mem.Free(mem.Allocate(0))
	assert.Zero(t, p.Stats().Blocks.Current)
}

func TestUnclearedSkipsTheZeroing(t *testing.T) {
	a := newAllocator(t, pinnedPool(t), arrowmr.Options{})
	a.Free(fill(a.Allocate(200), 0xFF))
	b := a.Uncleared().Allocate(100)
	assert.Equal(t, repeat(0xFF, 100), b)
	b = a.Uncleared().Reallocate(200, b)
	assert.Equal(t, repeat(0xFF, 200), b)
	assert.True(t, a.Owns(b))
	a.Free(b)
}

func TestASliceGrowsInPlaceUntilItMeetsANeighbour(t *testing.T) {
	p := pinnedPool(t)
	a := newAllocator(t, p, arrowmr.Options{})
	b := fill(a.Allocate(64), 1)
	start := address(b)
	for size := 128; size <= 64<<10; size *= 2 {
		b = a.Reallocate(size, b)
		require.Equal(t, start, address(b), "at %d bytes", size)
	}
	assert.Equal(t, 64<<10, p.Stats().Live.Current)

	neighbour := fill(a.Allocate(64), 2)
	b = a.Reallocate(128<<10, b)
	assert.NotEqual(t, start, address(b))
	assert.Equal(t, repeat(1, 64), b[:64])
	assert.Equal(t, repeat(2, 64), neighbour)
	a.Free(neighbour)
	a.Free(b)
}

func TestASliceGrowsInPlaceUnderAdaptorsWhichSeeIt(t *testing.T) {
	budget := must.Get(adapt.NewBudget(4096, adapt.BudgetOptions{}))
	counter := adapt.Count(adapt.Zero(adapt.Charge(pinnedPool(t), budget)))
	a := newAllocator(t, counter, arrowmr.Options{})
	b := fill(a.Allocate(256), 7)
	grown := a.Reallocate(4096, b)
	assert.Equal(t, address(b), address(grown))
	assert.Equal(t, append(repeat(7, 256), repeat(0, 4096-256)...), grown)
	assert.Equal(t, 4096, budget.Stats().Used)
	assert.Equal(t, 4096, counter.Stats().Live.Current)
	a.Free(grown)
	assert.Zero(t, budget.Stats().Used)
}

// An heir has every method of the pool, Resize included, and limits only what comes through Allocate.
type heir struct {
	*pool.Pool[pinned.Ptr]
	limited mr.MemoryResource[pinned.Ptr]
}

func (h heir) Allocate(l mr.Layout, s *mr.Stream) (pinned.Ptr, error) {
	return h.limited.Allocate(l, s)
}

func TestGrowingDoesNotSlipPastALimit(t *testing.T) {
	p := pinnedPool(t)
	for _, r := range []mr.MemoryResource[pinned.Ptr]{adapt.Limit(p, 4096), heir{p, adapt.Limit(p, 4096)}} {
		a := newAllocator(t, r, arrowmr.Options{})
		b := a.Reallocate(1024, fill(a.Allocate(256), 7))
		assert.ErrorIs(t, panicOf(func() { a.Reallocate(8192, b) }), mr.ErrOutOfMemory)
		assert.True(t, a.Owns(b), "a failure loses nothing")
		assert.Equal(t, repeat(7, 256), b[:256])
		a.Free(b)
	}
}

func TestShrinkingGivesMemoryBackIfItCanAndNeverFails(t *testing.T) {
	p := pinnedPool(t)
	a := newAllocator(t, p, arrowmr.Options{})
	b := a.Reallocate(512, fill(a.Allocate(capacity), 3))
	assert.Equal(t, capacity, p.Stats().Live.Current, "there was nowhere to move to")
	assert.Equal(t, repeat(3, 512), b)
	a.Free(b)

	b = a.Reallocate(512, fill(a.Allocate(capacity/2), 4))
	assert.Equal(t, 512, p.Stats().Live.Current)
	assert.Equal(t, repeat(4, 512), b)
	a.Free(b)
}

func TestASliceFreedUnderAQueuedCopyIsLeftAlone(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	shared := newPool(t, pinned.New(devs[0]), capacity)
	for _, dev := range devs {
		s := mrtest.Stream(t, dev)
		a := newAllocator(t, shared, arrowmr.Options{Stream: s})
		onDevice := must.Get(mr.Make[byte](device.New(dev), 1024, s))
		before, b := a.Allocate(1024), fill(a.Allocate(1024), 9)
		release := gpu.Hold(s.Handle())
		require.NoError(t, mr.Copy(onDevice, must.Get(a.View(b)), s))
		a.Free(b)

		// Neither a new slice nor a growing one may take those bytes.
		next, grown := fill(a.Allocate(1024), 1), fill(a.Reallocate(2048, before), 2)
		release()
		got := make([]byte, 1024)
		require.NoError(t, onDevice.Download(t.Context(), got, s))
		assert.Equal(t, repeat(9, 1024), got)
		a.Free(next)
		a.Free(grown)
		require.NoError(t, errors.Join(onDevice.Free(), mr.Trim(t.Context(), shared, 0)))
	}
}

func TestOwnsAnyPartOfALiveSliceAndNothingElse(t *testing.T) {
	p := pinnedPool(t)
	a, other := newAllocator(t, p, arrowmr.Options{}), newAllocator(t, p, arrowmr.Options{})
	b, theirs := a.Allocate(1000), other.Allocate(1000)
	defer other.Free(theirs)
	assert.True(t, a.Owns(b))
	assert.True(t, a.Owns(b[999:]))
	view := must.Get(a.View(b[100:300]))
	assert.Equal(t, pinned.Ptr(address(b)+100), view.Ptr())
	assert.Equal(t, 200, view.Len())
	assert.Zero(t, must.Get(a.View(nil)).Len())

	for _, not := range [][]byte{nil, b[5:5], theirs, make([]byte, 8), unsafe.Slice(&b[0], 1001)} {
		assert.False(t, a.Owns(not))
	}
	short := a.Reallocate(900, b)
	assert.False(t, a.Owns(b[900:]))
	a.Free(short)
	_, err := a.View(short)
	assert.ErrorIs(t, err, mr.ErrInvalidPointer)
}

func TestABadFreeIsReportedAndHarmless(t *testing.T) {
	p := pinnedPool(t)
	for name, misuse := range map[string]func(a memory.Allocator, live []byte){
		"foreign":         func(a memory.Allocator, _ []byte) { a.Free(make([]byte, 8)) },
		"interior":        func(a memory.Allocator, live []byte) { a.Free(live[64:]) },
		"interior resize": func(a memory.Allocator, live []byte) { a.Free(a.Reallocate(64, live[64:])) },
		"double":          func(a memory.Allocator, _ []byte) { b := a.Allocate(8); a.Free(b); a.Free(b) },
	} {
		a := must.Get(arrowmr.New(p, arrowmr.Options{}))
		live := a.Allocate(128)
		misuse(a, live)
		assert.ErrorIs(t, a.Err(), mr.ErrInvalidPointer, name)
		assert.Equal(t, 1, p.Stats().Blocks.Current, name)
		a.Free(live[:0])
	}
}

func TestAFailedFreeCanBeRepeated(t *testing.T) {
	broken := errors.New("broken")
	failures := []error{broken, nil}
	r := adapt.Inject(pinnedPool(t), adapt.Faults{Deallocate: func(n int, _ mr.Layout) error { return failures[n-1] }})
	a := must.Get(arrowmr.New(r, arrowmr.Options{}))
	b := a.Allocate(8)
	a.Free(b)
	assert.ErrorIs(t, a.Err(), broken)
	assert.True(t, a.Owns(b))
	a.Free(b)
	assert.False(t, a.Owns(b))
}

func TestBadArgumentsAreNamed(t *testing.T) {
	p := pinnedPool(t)
	_, err := arrowmr.New[pinned.Ptr](nil, arrowmr.Options{})
	assert.ErrorContains(t, err, "no resource")
	_, err = arrowmr.New(p, arrowmr.Options{WhenFull: 9})
	assert.ErrorContains(t, err, "WhenFull is 9")
	elsewhere, _ := mrtest.Device(t)
	_, err = arrowmr.New(p, arrowmr.Options{Stream: mrtest.Stream(t, elsewhere)})
	assert.ErrorIs(t, err, mr.ErrWrongDevice)

	a := newAllocator(t, p, arrowmr.Options{WhenFull: arrowmr.UseHeap})
	for _, size := range []int{-1, math.MaxInt} {
		assert.ErrorIs(t, panicOf(func() { a.Allocate(size) }), mr.ErrInvalidLayout)
	}
}

func TestGoroutinesResizeAtRandomWithoutDisturbingEachOther(t *testing.T) {
	dev, _ := mrtest.Device(t)
	p := newPool(t, pinned.New(dev), 64<<10) // small enough for some slices to go to the heap
	a := newAllocator(t, p, arrowmr.Options{Stream: mrtest.Stream(t, dev), WhenFull: arrowmr.UseHeap})
	var group sync.WaitGroup
	for worker := range 4 {
		group.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(worker)))
			var held [8][]byte
			for range 500 {
				i, size := random.IntN(len(held)), random.IntN(1<<random.IntN(15))
				mark, kept := byte(1+worker*len(held)+i), min(size, len(held[i]))
				held[i] = a.Reallocate(size, held[i])
				assert.True(t, bytes.Equal(append(repeat(mark, kept), make([]byte, size-kept)...), held[i]))
				fill(held[i], mark)
			}
			for _, b := range held {
				a.Free(b)
			}
		})
	}
	group.Wait()
}

func TestAnAllocatorOverAMachinesPinnedMemoryOpensNoDevice(t *testing.T) {
	gpu := sim.New(sim.Config{Devices: 2})
	machine := must.Get(caching.OpenDriver(gpu, caching.Options{}))
	defer machine.Close()
	a := must.Get(arrowmr.New(machine.Pinned(), arrowmr.Options{}))
	must.Get(machine.Allocator(1))
	a.Free(a.Allocate(1))
	assert.False(t, must.Get(gpu.Active(0)))
}
