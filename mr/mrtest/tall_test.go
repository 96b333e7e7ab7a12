package mrtest_test

import (
	"testing"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/mrtest"
)

// clearing clears each new block from far down the call stack, as the lowest of many adaptors would.
type clearing struct{ mr.MemoryResource[device.Ptr] }

func (c clearing) Upstream() mr.MemoryResource[device.Ptr] { return c.MemoryResource }

func (c clearing) Allocate(l mr.Layout, s *mr.Stream) (device.Ptr, error) {
	p, err := c.MemoryResource.Allocate(l, s)
	if err != nil {
		return 0, err
	}
	view, err := mr.ViewOf[byte](mr.DeviceOf(c), p, l.Size)
	if err != nil {
		return 0, err
	}
	return p, framesDown(64, func() error { return view.Fill(0, s) })
}

func framesDown(n int, f func() error) error {
	if n == 0 {
		return f()
	}
	return framesDown(n-1, f)
}

// recycling keeps its one block when that is freed.
type recycling struct {
	mr.MemoryResource[device.Ptr]
	block device.Ptr
}

func (r recycling) Upstream() mr.MemoryResource[device.Ptr]            { return r.MemoryResource }
func (r recycling) Allocate(mr.Layout, *mr.Stream) (device.Ptr, error) { return r.block, nil }
func (r recycling) Deallocate(device.Ptr, mr.Layout, *mr.Stream) error { return nil }

func TestAllocatorMayTouchItsMemoryFromATallStack(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	base := device.New(dev)
	backing, err := mr.Make[byte](base, 256, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer backing.Free()
	r := mrtest.Watch(clearing{recycling{base, backing.Ptr()}})
	for range 2 {
		buf, err := mr.Make[byte](r, 256, nil)
		if err != nil || buf.Free() != nil || gpu.Err() != nil {
			t.Fatal(err, gpu.TakeErr())
		}
	}
}
