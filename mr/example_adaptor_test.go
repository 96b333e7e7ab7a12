package mr_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// largest is an adaptor that refuses blocks above a size.
type largest[P mr.Pointer] struct {
	mr.MemoryResource[P]
	size int
}

func (r largest[P]) Upstream() mr.MemoryResource[P] { return r.MemoryResource }

func (r largest[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := l.Check(); err != nil {
		return 0, err
	}
	if l.Size > r.size {
		return 0, &mr.OutOfMemoryError{Layer: "largest", Requested: l.Size}
	}
	return r.MemoryResource.Allocate(l, s)
}

func ExampleAdaptor() {
	r := largest[host.Ptr]{host.New(), 1024}
	_, err := mr.Make[byte](r, 2048, nil)
	fmt.Println(err)
	_, hasStats := mr.StatsOf(r)
	fmt.Println(hasStats)
	// Output:
	// out of memory: largest refused 2 KiB; something must be freed first
	// true
}

// metered is an adaptor that counts the bytes held through it.
type metered[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	bytes    atomic.Int64
}

func (r *metered[P]) Upstream() mr.MemoryResource[P] { return r.upstream }

func (r *metered[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	p, err := r.upstream.Allocate(l, s)
	if err == nil {
		r.bytes.Add(int64(l.Size))
	}
	return p, err
}

func (r *metered[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	err := r.upstream.Deallocate(p, l, s)
	if err == nil { // after an error the block is still live
		r.bytes.Add(-int64(l.Size))
	}
	return err
}

func ExampleOwner() {
	arena := must.Get(pool.NewArena(host.New(), 4096))
	defer arena.Close()
	r := &metered[host.Ptr]{upstream: arena}
	buf := must.Get(mr.Make[byte](r, 1000, nil))
	fmt.Println(r.bytes.Load())
	must.Do(arena.Reset(nil))
	fmt.Println(r.bytes.Load(), errors.Is(buf.Fill(1, nil), mr.ErrClosed))
	// Output:
	// 1000
	// 0 true
}

// holding is a resource whose free never waits. It holds each block until the work on it is done.
type holding[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	live     mr.BlockTable[P, struct{}]
	freed    mr.FenceQueue[mr.Block[P]]
}

func (r *holding[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return r.live.Free(p, l, func(_ struct{}, uses mr.Uses) error { // which refuses a bad free
		if err := mr.DeviceOf(r.upstream).Accepts(p.Kind(), s); err != nil {
			return err
		}
		idle, err := uses.Fence(s)
		if err == nil {
			r.freed.Add(idle, mr.Block[P]{Ptr: p, Layout: l})
		}
		return err
	})
}

func (r *holding[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	wait := r.freed.Waiter() // before the sweep, so that it misses no block that comes free meanwhile
	if err := r.giveBackIdle(); err != nil {
		return 0, err
	}
	p, err := r.upstream.Allocate(l, s)
	if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); ok && wait != nil {
		amended := *refusal
		amended.Wait = wait
		return 0, &amended
	}
	if p != 0 {
		r.live.Add(p, l, struct{}{})
	}
	return p, err
}

func (r *holding[P]) giveBackIdle() error {
	var idle []mr.Block[P]
	err := r.freed.Sweep(func(b mr.Block[P]) { idle = append(idle, b) })
	for _, b := range idle {
		err = errors.Join(err, mr.DeviceOf(r.upstream).Undo(func() error {
			return r.upstream.Deallocate(b.Ptr, b.Layout, nil)
		}))
	}
	return err
}

func (r *holding[P]) Upstream() mr.MemoryResource[P] { return r.upstream }

func (r *holding[P]) Close() error {
	return errors.Join(r.freed.Fence().Wait(context.Background()), r.giveBackIdle())
}

func TestTheManualsResourcesKeepTheContract(t *testing.T) {
	type resource = mr.MemoryResource[device.Ptr]
	for name, build := range map[string]func(testing.TB, resource) resource{
		"metered": func(_ testing.TB, r resource) resource { return &metered[device.Ptr]{upstream: r} },
		"holding": func(_ testing.TB, r resource) resource { return &holding[device.Ptr]{upstream: r} },
	} {
		t.Run(name, func(t *testing.T) { mrtest.Check(t, device.New, build, mrtest.Options{}) })
	}
}
