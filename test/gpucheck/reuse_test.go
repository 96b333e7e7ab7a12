package gpucheck

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

const (
	stale, fresh = 0x11, 0x22 // what a block's old and new owners write
	pageSize     = 2 * mib
	// headStart is how long a new owner gets to write ahead of the old one's work, which a sound resource never lets
	// it do. Too short a time could miss a fault, but cannot invent one.
	headStart = 100 * time.Millisecond
)

// overtake frees blocks on one stream behind stores that are yet to happen. Another stream then allocates and writes a
// block, and gets some time to finish first. It returns that block's address, and whether any stale store landed in it.
func overtake[P mr.Pointer](
	r rig, resource mr.MemoryResource[P], old []P, oldSize, size int, lead time.Duration,
) (block P, damaged bool) {
	a, b, late := r.Stream(0), r.Stream(0), newStraggler(r)
	for _, p := range old {
		late.store(driver.Addr(p), stale, a)
	}
	r.finishesWithin(lead, late.release, func() (err error) {
		for _, p := range old {
			err = errors.Join(err, resource.Deallocate(p, mr.Layout{Size: oldSize}, a))
		}
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(context.Background(), 3*patience)
		defer cancel()
		if block, err = mr.AllocateContext(ctx, resource, mr.Layout{Size: size}, b); err != nil {
			return err
		}
		for offset := 0; offset < size; offset += oldSize {
			err = errors.Join(err, r.api.Fill(driver.Addr(block)+driver.Addr(offset), fresh, 4, b.Handle()))
		}
		return errors.Join(err, b.Synchronize(ctx))
	})
	r.sync(a)
	for offset := 0; offset < size; offset += oldSize {
		damaged = damaged || r.word(driver.Addr(block)+driver.Addr(offset)) != fourOf(fresh)
	}
	r.must(resource.Deallocate(block, mr.Layout{Size: size}, nil))
	return block, damaged
}

func take[P mr.Pointer](r rig, resource mr.MemoryResource[P], size int) P {
	r.t.Helper()
	p, err := resource.Allocate(mr.Layout{Size: size}, nil)
	r.must(err)
	return p
}

// hasty is the fault that the check is for: it hands its one block out again with no regard for streams.
type hasty struct{ block device.Ptr }

func (h hasty) Allocate(mr.Layout, *mr.Stream) (device.Ptr, error) { return h.block, nil }
func (hasty) Deallocate(device.Ptr, mr.Layout, *mr.Stream) error   { return nil }

func TestReuseTooEarlyIsDetected(t *testing.T) {
	each(t, func(r rig) {
		block := device.Ptr(r.alloc(driver.DeviceMemory, pageSize))
		_, damaged := overtake(r, hasty{block}, []device.Ptr{block}, pageSize, pageSize, patience)
		r.forgive()
		if !damaged {
			r.t.Skip("streams do not overtake each other here, so the other reuse checks prove nothing")
		}
	})
}

func TestReuseWaitsForEarlierWork(t *testing.T) {
	full := pool.Options{MaxSize: pageSize} // so that the pool has no choice but to reuse
	t.Run("pool", reuseIsSafe(true, func(r rig) deviceResource { return newPool(r.t, device.New(r.dev), full) }))
	t.Run("paged", reuseIsSafe(true, func(r rig) deviceResource { return newPaged(r.t, r.dev, full) }))
	t.Run("pinned pool", reuseIsSafe(true, func(r rig) mr.MemoryResource[pinned.Ptr] {
		return newPool(r.t, pinned.New(r.dev), full)
	}))
	t.Run("plain", reuseIsSafe(false, func(r rig) deviceResource { return device.New(r.dev) }))
	t.Run("async", reuseIsSafe(false, func(r rig) deviceResource {
		r.needs("pools", r.dev.Info().AsyncPools)
		async, err := device.NewAsync(r.dev, device.AsyncOptions{})
		r.must(err)
		r.later(async.Close)
		return async
	}))
}

// reuseIsSafe leaves a resource no choice but to reuse a block's memory. Either the resource is capped at one page, or
// the block is so large that the device has no room for two.
func reuseIsSafe[P mr.Pointer](capped bool, build func(rig) mr.MemoryResource[P]) func(*testing.T) {
	return func(t *testing.T) {
		each(t, func(r rig) {
			resource, s, size := build(r), r.Stream(0), pageSize
			r.needsStraggler()
			if !capped {
				size = r.free() / 16 * 9 &^ (pageSize - 1)
			}
			old, err := resource.Allocate(mr.Layout{Size: size}, s)
			r.must(err)
			r.sync(s)
			block, damaged := overtake(r, resource, []P{old}, size, size, headStart)
			assert.False(r.t, damaged, "work from before the free wrote into the next owner's block")
			if capped {
				assert.Equal(r.t, old, block)
			} else if stats, ok := mr.StatsOf(resource); ok {
				assert.Less(r.t, stats.Reserved.Peak, 2*size, "the memory was not reused")
			}
		})
	}
}

func TestReuseOfMovedPagesWaitsForEarlierWork(t *testing.T) {
	each(t, func(r rig) {
		paged := newPaged(r.t, r.dev, pool.Options{MaxSize: 3 * pageSize})
		r.needsStraggler()
		first, kept, last := take(r, paged, pageSize), take(r, paged, pageSize), take(r, paged, pageSize)
		r.must(r.api.Write(driver.Addr(kept), []byte{7, 7, 7, 7}))
		_, damaged := overtake(r, paged, []device.Ptr{first, last}, pageSize, 2*pageSize, headStart)
		assert.False(r.t, damaged, "work at a page's old address wrote into its next owner's block")
		assert.Positive(r.t, paged.Stats().Moved)
		assert.Equal(r.t, fourOf(7), r.word(driver.Addr(kept)))
		r.must(paged.Deallocate(kept, mr.Layout{Size: pageSize}, nil))
	})
}

func TestReuseSparesWhatAGraphWrites(t *testing.T) {
	each(t, func(r rig) {
		ability[driver.Capturer](r)
		shared, s := newPool(r.t, device.New(r.dev), pool.Options{}), r.Stream(0)
		private, err := pool.NewPrivate(shared, pool.PrivateOptions{})
		r.must(err)
		r.later(private.Close)
		result, err := mr.Make[uint32](shared, 1024, s)
		r.must(err)
		r.later(result.Free)
		r.sync(s)

		graph, err := s.Capture(func() error {
			scratch, err := mr.Make[uint32](private, result.Len(), s) // which grows both pools in mid-capture
			if err != nil {
				return err
			}
			return errors.Join(scratch.Fill(fourOf(stale), s), mr.Copy(result, scratch, s), scratch.Free())
		})
		r.must(err)
		defer graph.Close()
		other, err := mr.Make[uint32](shared, result.Len(), s)
		r.must(err)
		r.later(other.Free)
		r.must(other.Fill(fourOf(fresh), s))
		for range 3 {
			r.must(result.Fill(0, s))
			r.must(graph.Launch(s))
			r.sync(s)
			assert.Equal(r.t, fourOf(stale), r.word(driver.Addr(result.Ptr())))
			assert.Equal(r.t, fourOf(fresh), r.word(driver.Addr(other.Ptr())))
		}
	})
}

func newPool[P mr.Pointer](t testing.TB, upstream mr.MemoryResource[P], opts pool.Options) *pool.Pool[P] {
	p, err := pool.New(upstream, opts)
	return closeLater(t, p, err)
}

func newDefaultStack(r rig) *caching.Allocator[device.Ptr] { return newCaching(r, caching.Options{}) }

func newCaching(r rig, opts caching.Options) *caching.Allocator[device.Ptr] {
	r.t.Setenv("GPUMR_ALLOC_CONF", "")
	r.t.Setenv("GPUMR_NO_MEMORY_CACHING", "")
	stack, err := caching.New(r.dev, opts)
	r.must(err)
	r.later(stack.Close)
	return stack
}

func newPaged(t testing.TB, dev *mr.Device, opts pool.Options) *pool.Pool[device.Ptr] {
	p, err := pool.NewPaged(dev, opts)
	return closeLater(t, p, err)
}

func closeLater[P mr.Pointer](t testing.TB, p *pool.Pool[P], err error) *pool.Pool[P] {
	if errors.Is(err, mr.ErrUnsupported) {
		notApplicable(t, "%v", err)
	}
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}
