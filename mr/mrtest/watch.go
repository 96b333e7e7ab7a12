package mrtest

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// A Trait says how a resource differs from a plain pool. Traits can be combined with |.
type Trait uint8

// The traits.
const (
	// Scratch reuses host-visible memory in stream order, like device memory.
	Scratch Trait = 1 << iota
	// Arena does not know its blocks one by one: they end together, whether they were freed or not.
	Arena
	// TracksUses lets a block be marked as used on further streams, and orders its free after those by itself.
	// [Watch] does not need it for uses that are kept in an [mr.BlockTable].
	TracksUses
	// Trusting may accept a bad free.
	Trusting
	// ServesGraphs allocates on a capturing stream.
	ServesGraphs
)

// Watch tells the simulator the bounds and lifetime of each block of r, which a sub-allocator hides from the driver.
// It then reports a use out of bounds or after a free, a free under queued work, and a block handed out too early.
// All of r's blocks must go through the result. If r is not on a simulator, Watch returns r.
//
// The built-in pools and arenas need no Watch, nor does any other resource that has an [mr.BlockWatcher].
func Watch[P mr.Pointer](r mr.MemoryResource[P], traits ...Trait) mr.MemoryResource[P] {
	gpu := simulator(mr.DeviceOf(r))
	if gpu == nil {
		return r
	}
	var all Trait
	for _, trait := range traits {
		all |= trait
	}
	return &watched[P]{r, gpu.NewWatcher(sim.WatchOptions{
		Scratch: all&Scratch != 0, Arena: all&Arena != 0, TracksUses: all&TracksUses != 0,
	})}
}

func simulator(dev *mr.Device) *sim.GPU {
	if dev == nil {
		return nil
	}
	gpu, _ := dev.Backend().(*sim.GPU)
	return gpu
}

type watched[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	watcher  *sim.Watcher
}

func (w *watched[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	addr, err := w.watcher.Allocate(l.Size, order(s), func() (driver.Addr, error) {
		p, err := w.upstream.Allocate(l, s)
		return driver.Addr(p), err
	})
	return P(addr), err
}

func (w *watched[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return w.watcher.Resize(driver.Addr(p), l.Size, 0, order(s), func() error {
		return w.upstream.Deallocate(p, l, s)
	})
}

func (w *watched[P]) Resize(c mr.Resizing[P]) error {
	return w.watcher.Resize(driver.Addr(c.Ptr), c.Layout.Size, c.Size, order(c.Stream), func() error {
		return c.PassTo(w.upstream)
	})
}

func (w *watched[P]) Upstream() mr.MemoryResource[P] { return w.upstream }

func order(s *mr.Stream) sim.Order {
	if s.Device() == nil {
		return sim.Order{}
	}
	o := sim.Order{Device: s.Device().Driver(), Closed: s.Closed}
	if !s.Closed() {
		o.Stream = s.Handle()
		return o
	}
	// Of closed streams, only one that stands for several others can still give a handle, which follows them all.
	_ = s.Enqueue(func(handle driver.Stream) error {
		o.Stream, o.Closed = handle, nil
		return nil
	})
	return o
}
