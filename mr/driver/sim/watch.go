package sim

import (
	"iter"
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
)

// A Watcher tells the simulator the bounds and lifetimes of one allocator's blocks, which no driver call shows.
// Most tests use it through mrtest.Watch. Watchers may be nested, as a pool is over a pool.
type Watcher struct {
	gpu     *GPU
	options WatchOptions
}

// WatchOptions say where an allocator differs from a plain pool.
type WatchOptions struct {
	Scratch    bool // it reuses host-visible memory in stream order, like device memory
	Arena      bool // its blocks can end without a free
	TracksUses bool // it orders a free after the block's uses on other streams by itself
}

// An Order is the stream of an allocation or a free. The zero value is host order.
type Order struct {
	Device driver.Device
	Stream driver.Stream
	// Closed, if set, reports whether the stream is destroyed or about to be, so that its handle means nothing.
	// It must not call the simulator.
	Closed func() bool
}

type watchedBlock struct {
	Range
	watcher   *Watcher
	allocated site
	lifetime  *lifetime
	freed     *blockFree // nil while it is live
	adjoins   bool       // it is a chunk of mapped pages, which a sub-allocator may use as one with the next
}

type blockFree struct {
	stream *stream
	after  clock
	site   site
}

// NewWatcher returns a watcher for one allocator. It finds most with [Config.Races].
func (g *GPU) NewWatcher(options WatchOptions) *Watcher { return &Watcher{g, options} }

// streamOf returns the stream of an order, nil for the host. It reports false where nothing can be judged: a destroyed
// stream is not known by its handle, and work on a capturing one runs at some other time.
func (g *GPU) streamOf(o Order) (*stream, bool) {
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

// Allocate runs allocate. If that succeeds, the block must overlap no live one, and be ordered after all earlier work
// on its bytes.
func (w *Watcher) Allocate(size int, o Order, allocate func() (driver.Addr, error)) (driver.Addr, error) {
	addr, err := allocate()
	if err != nil || size <= 0 {
		return addr, err
	}
	g := w.gpu
	g.mu.Lock()
	defer g.mu.Unlock()
	b := &watchedBlock{Range: Range{addr, size}, watcher: w, allocated: g.site()}
	b.lifetime = g.newLifetime(b.allocated)
	w.checkHandOut(b, o)
	lo, hi := b.bounds()
	region := g.regionAt(addr)
	if region == nil {
		return addr, nil // plain host memory, or a fault that its first use will show
	}
	b.adjoins = region.page != nil && g.calledFrom(housekeeping, callers())
	g.watched.Update(lo, hi, func(blocks []*watchedBlock) []*watchedBlock {
		// What any watcher knows as freed is out of date: the memory has gone upstream, and is handed out again.
		stale := func(old *watchedBlock) bool { return old.watcher == w || old.freed != nil }
		return append(slices.DeleteFunc(slices.Clone(blocks), stale), b)
	})
	return addr, nil
}

func (w *Watcher) checkHandOut(b *watchedBlock, o Order) {
	g := w.gpu
	s, known := g.streamOf(o)
	to := s.String()
	if r := g.regionAt(b.Addr); r != nil && r.memory.host != nil && !w.options.Scratch {
		s, to = nil, "the host, which can touch them,"
	}
	for old := range g.blocksIn(b.Range) {
		switch {
		case old.watcher != w:
		case old.freed == nil && !w.options.Arena:
			g.report("overlap: %v are handed out%v\n\twhile %v are live, allocated%v",
				b.Range, b.allocated, old.Range, old.allocated.orElse(" earlier"))
			return
		case old.freed != nil && known && !old.freed.after.before(s):
			g.report("early reuse: %v are handed to %s%v\n\twhich is not ordered after their free on %v%v",
				b.Range, to, b.allocated, old.freed.stream, old.freed.site)
			return
		}
	}
	if u, ok := g.unorderedUseIn(b.Range, func(u use) bool { return u.before(s) }); ok && known {
		g.report("early reuse: %v are handed to %s%v\n\twhich is not ordered after the %v", b.Range, to, b.allocated, u)
	}
}

// Free runs free. If that succeeds, the block at addr must have been live, and the free ordered after all its uses.
func (w *Watcher) Free(addr driver.Addr, o Order, free func() error) error {
	// The block ends first, since another goroutine may be handed its bytes before free returns.
	conclude := w.beginFree(addr, o)
	err := free()
	w.gpu.mu.Lock()
	defer w.gpu.mu.Unlock()
	conclude(err == nil)
	return err
}

func (w *Watcher) beginFree(addr driver.Addr, o Order) (conclude func(accepted bool)) {
	g := w.gpu
	g.mu.Lock()
	defer g.mu.Unlock()
	span, _ := g.watched.At(int(addr))
	i := slices.IndexFunc(span.Value, func(b *watchedBlock) bool { return b.watcher == w && b.Addr == addr })
	if i < 0 {
		return func(bool) {}
	}
	b, free := span.Value[i], &blockFree{site: g.site()}
	if first := b.freed; first != nil {
		return func(accepted bool) {
			if accepted && !w.options.Arena {
				g.report("double free: %v are freed%v\n\tand were freed%v",
					b.Range, free.site, first.site.orElse(" before"))
			}
		}
	}
	s, known := g.streamOf(o)
	if free.stream = s; known && s != nil {
		free.after = g.now(s)
	}
	b.freed = free
	judged := known && !w.options.TracksUses
	u, racing := g.unorderedUseIn(b.Range, func(u use) bool { return !judged || g.precedesFree(u, s, b.lifetime) })
	return func(accepted bool) {
		if !accepted {
			b.freed = nil
			return
		}
		if b.lifetime.end(); racing {
			g.report("free under queued work: %v are freed on %v%v\n\twhich is not ordered after the %v",
				b.Range, s, free.site, u)
		}
	}
}

// forgetFreedBlocks is for addresses that lose their page. Their live blocks stay watched, since a pool that sleeps
// maps other pages there later. An arena's may have ended unseen.
func (g *GPU) forgetFreedBlocks(lo, hi int) {
	over := func(b *watchedBlock) bool { return b.freed != nil || b.watcher.options.Arena }
	for _, span := range slices.Collect(g.watched.Within(lo, hi)) {
		if live := slices.DeleteFunc(slices.Clone(span.Value), over); len(live) > 0 {
			g.watched.Put(span.Lo, span.Hi, live)
		} else {
			g.watched.Delete(span.Lo, span.Hi)
		}
	}
}

// unorderedUseIn returns a use of the memory behind a range for which ordered reports false.
func (g *GPU) unorderedUseIn(r Range, ordered func(use) bool) (use, bool) {
	for span := range g.regions.Within(r.bounds()) {
		in := span.Value
		if u, ok := in.memory.history.conflict(span.Lo-in.base, span.Hi-in.base, true, ordered); ok {
			return u, true
		}
	}
	return use{}, false
}

func (g *GPU) blocksIn(r Range) iter.Seq[*watchedBlock] {
	return func(yield func(*watchedBlock) bool) {
		for span := range g.watched.Within(r.bounds()) {
			for _, b := range span.Value {
				if !yield(b) {
					return
				}
			}
		}
	}
}

// inAdjoinedChunks reports whether live chunks of one watcher cover a range.
func (g *GPU) inAdjoinedChunks(r Range, w *Watcher) bool {
	isLiveChunk := func(b *watchedBlock) bool { return b.watcher == w && b.adjoins && b.freed == nil }
	covered := 0
	for span := range g.watched.Within(r.bounds()) {
		if slices.ContainsFunc(span.Value, isLiveChunk) {
			covered += span.Hi - span.Lo
		}
	}
	return covered == r.Size
}

// checkBlocks reports work that touches a watched block without lying within a live one.
func (g *GPU) checkBlocks(w work) {
	for _, o := range w.operands {
		lo, hi := o.bounds()
		for b := range g.blocksIn(o.Range) {
			start, end := b.bounds()
			if b.freed == nil && (start <= lo && hi <= end || b.adjoins && g.inAdjoinedChunks(o.Range, b.watcher)) {
				continue
			}
			used := w.site
			if used == nil {
				used = callers()
			}
			switch {
			case g.calledFrom(watching|housekeeping, used): // an allocator may clear, poison or guard its own memory
			case b.Addr > o.Addr && b.freed != nil:
				g.report("out of bounds: %v, used%v\n\trun into a block freed%v", o.Range, used, b.freed.site)
			case b.freed != nil:
				g.report("use after free: %v are used%v\n\tand were freed%v",
					o.Range, used, b.freed.site.orElse(" before"))
			default:
				g.report("out of bounds: %v, used%v\n\tare not within the block of %v allocated%v",
					o.Range, used, b.Range, b.allocated.orElse(" earlier"))
			}
			return
		}
	}
}
