package sim

// The simulator learns of an allocator's blocks in one of two ways. The allocator tells it, through an mr.BlockWatcher,
// at the moment when a block changes hands. Or a Watcher stands around the allocator's calls, and so knows less: not
// what the allocator writes to a block, nor which blocks it keeps for a graph.

import (
	"github.com/gpumr/gpumr/internal/witness"
	"github.com/gpumr/gpumr/mr/driver"
)

// WatchOptions say where an allocator differs from a plain pool.
type WatchOptions struct {
	Scratch    bool // it reuses host-visible memory in stream order, like device memory
	Arena      bool // its blocks can end without a free
	TracksUses bool // it orders a free after the block's uses on other streams by itself
}

// An allocator is one resource whose blocks the simulator knows. Allocators may be nested, as a pool is over a pool.
type allocator struct {
	gpu *GPU
	WatchOptions
	fromOutside bool // a Watcher speaks for it
}

func (a *allocator) Resized(addr driver.Addr, from, to int, o witness.Order) {
	a.gpu.mu.Lock()
	defer a.gpu.mu.Unlock()
	if to > from {
		a.handOut(addr, from, to, o)
	} else {
		a.beginFree(addr, from, to, o)(true)
	}
}

func (a *allocator) Adopt(addr driver.Addr, size int) {
	g := a.gpu
	g.mu.Lock()
	defer g.mu.Unlock()
	r := g.regionAt(addr)
	if r == nil || size <= 0 {
		return
	}
	b := a.newBlock(Range{addr, size})
	if upstreams := g.lifetimeAt(r, int(addr)); upstreams != nil {
		b.lifetime, b.borrowsLifetime = upstreams, true
	}
	b.sharedWithGraphs = true
	g.addBlock(b, b.Range)
	g.noteWritten(b.Range)
}

func (a *allocator) Forget(addr driver.Addr, size int) {
	a.gpu.mu.Lock()
	defer a.gpu.mu.Unlock()
	a.gpu.forgetBlocks(Range{addr, size}, func(b *watchedBlock) bool { return b.allocator == a })
}

// A Watcher tells the simulator of the blocks of an allocator that does not do so itself. Most tests use it through
// mrtest.Watch.
type Watcher struct{ allocator allocator }

// An Order is the stream of an allocation or a free. The zero value is host order.
type Order struct {
	Device driver.Device
	Stream driver.Stream
	// Closed, if set, reports whether the stream is destroyed or about to be, so that its handle means nothing.
	// It must not call the simulator.
	Closed func() bool
}

func (o Order) internal() witness.Order {
	return witness.Order{Device: o.Device, Stream: o.Stream, Closed: o.Closed}
}

// NewWatcher returns a watcher for one allocator. It finds most with [Config.Races].
func (g *GPU) NewWatcher(options WatchOptions) *Watcher {
	return &Watcher{allocator{gpu: g, WatchOptions: options, fromOutside: true}}
}

// Allocate runs allocate. If that succeeds, the block must overlap no live one, and be ordered after all earlier work
// on its bytes.
func (w *Watcher) Allocate(size int, o Order, allocate func() (driver.Addr, error)) (driver.Addr, error) {
	addr, err := allocate()
	if err == nil && size > 0 {
		w.allocator.Resized(addr, 0, size, o.internal())
	}
	return addr, err
}

// Resize runs resize, which changes the size of the block at addr, or with a size of 0 frees it. If that succeeds, the
// bytes that it gains are judged as by [Watcher.Allocate]. Those that it loses must have been live, and their free
// ordered after all their uses.
func (w *Watcher) Resize(addr driver.Addr, from, to int, o Order, resize func() error) error {
	a, g := &w.allocator, w.allocator.gpu
	if to > from {
		err := resize()
		if err == nil {
			order := o.internal()
			order.Held = from == 0 // a graph may have used the block before it shrank to nothing
			a.Resized(addr, from, to, order)
		}
		return err
	}
	// The bytes are given up first, since another goroutine may be handed them before resize returns.
	g.mu.Lock()
	conclude := a.beginFree(addr, from, to, o.internal())
	g.mu.Unlock()
	err := resize()
	g.mu.Lock()
	defer g.mu.Unlock()
	conclude(err == nil)
	return err
}

// streamOf returns the stream of an order, nil for the host. It reports false where nothing can be judged: a destroyed
// stream is not known by its handle, and work on a capturing one runs at some other time.
func (g *GPU) streamOf(o witness.Order) (*stream, bool) {
	if o.Device == nil {
		return nil, true
	}
	d, ok := o.Device.(*device)
	if !ok || d.gpu != g || o.Closed != nil && o.Closed() {
		return nil, false
	}
	s := d.physical.defaultStream
	if o.Stream != 0 {
		s = g.streams.lookup(o.Stream)
	}
	return s, s != nil && s.capture == nil
}

// workAfter returns the work that an order follows beside its stream's.
func (g *GPU) workAfter(o witness.Order) (work clock) {
	for _, after := range o.After {
		if st, ok := after.(*stamp); ok && st.gpu == g {
			work = work.join(st.clock)
		}
	}
	return work
}
