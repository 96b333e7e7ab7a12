package arrowmr_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/arrowmr"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
)

// atRefusal returns r with f run at its nth refusal, even one that waiting cures, on the goroutine that allocates.
func atRefusal(r mr.MemoryResource[pinned.Ptr], n int, f func()) mr.MemoryResource[pinned.Ptr] {
	return adapt.Observe(r, adapt.SinkFunc(func(record mr.Record) {
		if record.Action != mr.AllocateFailed {
			return
		}
		if n--; n == 0 {
			f()
		}
	}))
}

func TestTheDefaultWaitsForQueuedWorkAndThenPanics(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	p := newPool(t, pinned.New(dev), capacity)
	a := newAllocator(t, atRefusal(p, 1, gpu.Hold(s.Handle())), arrowmr.Options{Stream: s})
	a.Free(a.Allocate(capacity))
	b := a.Allocate(capacity)
	assert.Positive(t, p.Stats().Failures)

	var refusal *mr.OutOfMemoryError
	require.ErrorAs(t, panicOf(func() { a.Allocate(1) }), &refusal)
	assert.Equal(t, capacity, refusal.Live)
	a.Free(b)
}

func TestWaitLastsUntilSomeoneFrees(t *testing.T) {
	for _, byAnother := range []bool{false, true} {
		p := pinnedPool(t)
		refused := make(chan struct{})
		r := atRefusal(p, 3, func() { close(refused) })
		a := newAllocator(t, r, arrowmr.Options{WhenFull: arrowmr.Wait, Context: t.Context()})
		holder := a
		if byAnother {
			holder = newAllocator(t, p, arrowmr.Options{})
		}
		all := holder.Allocate(capacity)
		got := make(chan []byte)
		go func() { got <- a.Allocate(100) }()
		<-refused
		holder.Free(all)
		b := <-got
		assert.True(t, a.Owns(b))
		a.Free(b)
	}
}

func TestWaitEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	r := atRefusal(adapt.Limit(pinnedPool(t), 1024), 2, cancel)
	a := newAllocator(t, r, arrowmr.Options{WhenFull: arrowmr.Wait, Context: ctx})
	defer a.Free(a.Allocate(1024))
	err := panicOf(func() { a.Allocate(1) })
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorIs(t, err, mr.ErrOutOfMemory)
}

func TestWaitRefusesWhatCouldNeverFit(t *testing.T) {
	p := pinnedPool(t)
	for r, size := range map[mr.MemoryResource[pinned.Ptr]]int{p: capacity + 1, adapt.Limit(p, 1024): 1025} {
		a := newAllocator(t, r, arrowmr.Options{WhenFull: arrowmr.Wait})
		assert.ErrorIs(t, panicOf(func() { a.Allocate(size) }), mr.ErrOutOfMemory)
	}
	a := newAllocator(t, adapt.Limit(p, 1024), arrowmr.Options{WhenFull: arrowmr.Wait})
	b, neighbour := a.Allocate(512), a.Allocate(256)
	defer a.Free(b)
	defer a.Free(neighbour)
	assert.ErrorIs(t, panicOf(func() { a.Reallocate(768, b) }), mr.ErrOutOfMemory, "a move needs both blocks at once")
}

func TestUseHeapSpillsAndComesBack(t *testing.T) {
	a := newAllocator(t, pinnedPool(t), arrowmr.Options{WhenFull: arrowmr.UseHeap})
	b := a.Reallocate(2*capacity, fill(a.Allocate(100), 5))
	assert.False(t, a.Owns(b))
	assert.Zero(t, address(b)%64)
	b = a.Reallocate(100, a.Reallocate(3*capacity, b))
	assert.True(t, a.Owns(b))
	assert.Equal(t, repeat(5, 100), b)
	a.Free(b)
}

func TestNoPolicyHidesAnotherError(t *testing.T) {
	p := pinnedPool(t)
	require.NoError(t, p.Close())
	for _, policy := range []arrowmr.Policy{arrowmr.Panic, arrowmr.Wait, arrowmr.UseHeap} {
		a := newAllocator(t, p, arrowmr.Options{WhenFull: policy})
		assert.ErrorIs(t, panicOf(func() { a.Allocate(1) }), mr.ErrClosed)
	}
}
