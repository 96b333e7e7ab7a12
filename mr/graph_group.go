package mr

// Graphs that share a pool share its memory: what one capture has freed, the next may allocate. Two things keep that
// safe. The launches of a group run one after another. And a buffer that is born in the memory of an earlier graph is
// a shared block: that graph's launch leaves it stale, and it cannot be read until it has been written again. A buffer
// that is born in its own graph's scratch loses in the same way what has been written to it between launches.
//
// Locks are taken in this order: groups, allocations, a stream's gate, a graph. Several of one kind go by address.

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sync"
	"unsafe"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr/driver"
)

// A GraphGroup is the graphs that use one pool. A resource that serves capturing streams, and lets one graph reuse
// another's memory, tells a group of its blocks. The zero GraphGroup is empty.
type GraphGroup struct {
	mu         sync.Mutex            // guards the fields below, and is held throughout a launch
	footprints map[*Graph]*footprint // for as long as each graph may run
	running    FenceQueue[*Graph]    // the same graphs, until they are closed and done
	lastLaunch Fence
	frees      Uses // the work that a launch might overtake on blocks that have been freed
}

// A footprint is the memory that a graph has allocated, and the part of it that the graph has allocated more than once.
type footprint struct{ all, reused spans.Set }

func addRange(set *spans.Set, addr driver.Addr, size int) {
	set.Add(int(addr), int(addr)+size)
}

func addSpans(set *spans.Set, more iter.Seq[spans.Span[struct{}]]) {
	for span := range more {
		set.Add(span.Lo, span.Hi)
	}
}

func overlaps(set *spans.Set, addr driver.Addr, size int) bool {
	for range set.Within(int(addr), int(addr)+size) {
		return true
	}
	return false
}

// Join adds the graph that s is capturing to the group, and notes that it may write size bytes at addr, if any.
func (gg *GraphGroup) Join(s *Stream, addr driver.Addr, size int) {
	g := s.capture()
	if g == nil {
		return
	}
	g.noteResidency(s.dev.ResidencyOf(addr))
	gg.mu.Lock()
	defer gg.mu.Unlock()
	if gg.footprints[g] == nil {
		if gg.footprints == nil {
			gg.footprints = map[*Graph]*footprint{}
		}
		gg.footprints[g] = new(footprint)
		gg.running.Add(g.fence().reuse(), g)
		g.mu.Lock()
		g.groups = append(g.groups, gg)
		g.mu.Unlock()
	}
	memory := gg.footprints[g]
	addSpans(&memory.reused, memory.all.Within(int(addr), int(addr)+size))
	addRange(&memory.all, addr, size)
}

// Follow makes later launches wait for f, the fence of a free outside any capture of a block that a graph allocated.
// Of a fence that is [Fence.Held], they wait for the work that has been queued.
func (gg *GraphGroup) Follow(f Fence) {
	gg.mu.Lock()
	defer gg.mu.Unlock()
	gg.frees.AddFence(f)
}

// Active reports whether any graph of the group is open or still running. Its cost does not grow with their number.
func (gg *GraphGroup) Active() bool {
	gg.mu.Lock()
	defer gg.mu.Unlock()
	if len(gg.footprints) > 0 {
		_ = gg.running.Sweep(gg.forget) // a graph whose fence cannot be read may still run
	}
	return len(gg.footprints) > 0
}

func (gg *GraphGroup) forget(g *Graph) { delete(gg.footprints, g) }

// Graphs returns the fence of each graph that is open or still running, as [Stream.ReuseFence] gives it in a capture.
func (gg *GraphGroup) Graphs() (fences []Fence) {
	gg.mu.Lock()
	defer gg.mu.Unlock()
	_ = gg.running.SweepAll(gg.forget) // as in Active
	for g := range gg.footprints {
		fences = append(fences, g.fence().reuse())
	}
	return fences
}

// Overwrites reports whether a graph of the group, other than the one whose fence is given, may write to a range.
func (gg *GraphGroup) Overwrites(addr driver.Addr, size int, except Fence) bool {
	gg.mu.Lock()
	defer gg.mu.Unlock()
	_ = gg.running.SweepAll(gg.forget) // as in Active
	for g, memory := range gg.footprints {
		if &g.work != except.join && overlaps(&memory.all, addr, size) {
			return true
		}
	}
	return false
}

// A sharedBlock is the state of a buffer that is written by others than its user: by a graph whose scratch it lies in,
// or by an adaptor that fills new blocks.
type sharedBlock struct {
	stale     spans.Set // the bytes that have been overwritten
	uploaded  spans.Set // the bytes that others than the block's own graph have written since that last ran
	lastWrite Fence     // on the last such launch or fill; every other use follows it
}

// A graphEffect is what a launch does to a shared block.
type graphEffect struct {
	overwrites    bool      // with its scratch, before anything else that it does to the block
	reads, writes spans.Set // it reads only what it has not written first
}

// sharedUsage returns the usage of a shared block, and nil for any other.
func (a *allocation) sharedUsage() *usage {
	if a != nil {
		if u := a.usage.Load(); u != nil && u.shared != nil {
			return u
		}
	}
	return nil
}

// findOverwriters makes a block that has just been allocated in g a shared one, if it lies in a graph's scratch.
// It cannot come to lie in a later graph's, since it is live.
func (g *Graph) findOverwriters(a *allocation) {
	g.mu.Lock()
	groups := slices.Clone(g.groups)
	g.mu.Unlock()
	u := a.usage.Load()
	for _, group := range groups {
		group.mu.Lock() // so that no launch sees the block half registered
		for writer, memory := range group.footprints {
			if writer != g && overlaps(&memory.all, a.addr, a.size) || overlaps(&memory.reused, a.addr, a.size) {
				u.shared = cmp.Or(u.shared, new(sharedBlock))
				u.shared.lastWrite = group.lastLaunch
				writer.editEffect(a, func(e *graphEffect) { e.overwrites = true })
			}
		}
		group.mu.Unlock()
	}
}

func (g *Graph) editEffect(a *allocation, edit func(*graphEffect)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.state == graphClosed {
		return
	}
	if g.effects[a] == nil {
		if g.effects == nil {
			g.effects = map[*allocation]*graphEffect{}
		}
		if n := len(g.effects); n&(n-1) == 0 { // often enough that a long capture's scratch does not pile up
			g.dropReturned()
		}
		g.effects[a] = new(graphEffect)
	}
	edit(g.effects[a])
}

// dropReturned needs mu.
func (g *Graph) dropReturned() {
	maps.DeleteFunc(g.effects, func(a *allocation, _ *graphEffect) bool { return a.usage.Load().returned.Load() })
}

var errStale = fmt.Errorf("%w: it has no contents until it is written or its own graph is launched", ErrOverwritten)

// checkReadable fails if work on s would read stale bytes. In a capture that is for each launch to decide.
func (r region) checkReadable(s *Stream) error {
	u := r.owner.sharedUsage()
	if u == nil {
		return nil
	}
	if g := s.capture(); g != nil {
		g.editEffect(r.owner, func(e *graphEffect) {
			var unwritten spans.Set
			addRange(&unwritten, r.addr, r.size)
			for written := range e.writes.Within(int(r.addr), int(r.addr)+r.size) {
				unwritten.Delete(written.Lo, written.Hi)
			}
			addSpans(&e.reads, unwritten.All())
		})
		return nil
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if overlaps(&u.shared.stale, r.addr, r.size) {
		return errStale
	}
	return nil
}

// noteWritten notes that work on s gives the region new contents.
func (r region) noteWritten(s *Stream) {
	r.owner.noteWriter(s)
	u := r.owner.sharedUsage()
	if u == nil {
		return
	}
	if g := s.capture(); g != nil {
		g.editEffect(r.owner, func(e *graphEffect) { addRange(&e.writes, r.addr, r.size) })
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.shared.stale.Delete(int(r.addr), int(r.addr)+r.size)
	if u.born != nil {
		addRange(&u.shared.uploaded, r.addr, r.size)
	}
}

// noteKernel notes that the region's address is given to a kernel, which nothing here can see. In the capture that made
// the buffer, the kernel is taken to produce its contents.
func (r region) noteKernel() {
	if u := r.owner.sharedUsage(); u != nil && u.born != nil && r.owner.home.capture() == u.born {
		r.noteWritten(r.owner.home)
	}
}

// lastWrite returns the fence that a use of the region must follow. The caller holds the allocation's access lock.
func (r region) lastWrite() Fence {
	if u := r.owner.sharedUsage(); u != nil {
		return u.shared.lastWrite
	}
	return Fence{}
}

// A sharedLaunch holds the locks on all that a launch shares with other graphs.
type sharedLaunch struct {
	graph   *Graph
	groups  []*GraphGroup
	blocks  []*allocation
	effects map[*allocation]*graphEffect
}

func byAddress[T any](a, b *T) int {
	return cmp.Compare(uintptr(unsafe.Pointer(a)), uintptr(unsafe.Pointer(b)))
}

func (g *Graph) lockShared() (l sharedLaunch) {
	g.mu.Lock()
	l.graph, l.groups = g, slices.Clone(g.groups)
	g.mu.Unlock()
	slices.SortFunc(l.groups, byAddress)
	for _, group := range l.groups {
		group.mu.Lock()
	}
	g.mu.Lock()
	if g.dropReturned(); len(g.effects) > 0 {
		l.effects, l.blocks = maps.Clone(g.effects), slices.SortedFunc(maps.Keys(g.effects), byAddress)
	}
	g.mu.Unlock()
	for _, a := range l.blocks {
		a.access.Lock()
	}
	return l
}

func (l sharedLaunch) unlock() {
	for _, a := range l.blocks {
		a.access.Unlock()
	}
	for _, group := range l.groups {
		group.mu.Unlock()
	}
}

// prepare refuses a launch that would read stale bytes, or leave them to a library that nothing can stop from reading.
// It makes s wait for all that the launch must not overtake.
func (l sharedLaunch) prepare(s *Stream) error {
	var before []Fence
	for _, a := range l.blocks {
		block, effect, own := a.sharedUsage().shared, l.effects[a], a.bornIn() == l.graph
		if effect.overwrites && !own && a.retained() {
			return fmt.Errorf("the graph's scratch lies in a buffer that another library retains: %w", ErrOverwritten)
		}
		for read := range effect.reads.All() {
			addr, size := driver.Addr(read.Lo), read.Hi-read.Lo
			if overlaps(&block.stale, addr, size) || effect.overwrites && overlaps(&block.uploaded, addr, size) {
				return fmt.Errorf("the graph reads a buffer whose contents are lost: %w", errStale)
			}
		}
		if before = append(before, block.lastWrite); effect.overwrites && (!own || !block.uploaded.Empty()) {
			queued, err := a.queuedWork()
			if err != nil {
				return err
			}
			before = append(before, queued)
		}
	}
	for _, group := range l.groups {
		group.frees.fences = slices.DeleteFunc(group.frees.fences, group.frees.finished)
		frees, _ := group.frees.queued() // it has no streams, whose fences might fail
		before = append(before, group.lastLaunch, frees)
	}
	for _, f := range before {
		if err := s.WaitFor(f); err != nil {
			return err
		}
	}
	return nil
}

// commit records the effects of a launch that has been queued.
func (l sharedLaunch) commit(launched Fence) {
	launched = launched.in(tolerant) // graphs of several devices may share pinned memory
	for _, group := range l.groups {
		group.lastLaunch = launched
		// Later launches follow this one, and so the frees that it has waited for, unless its device alone is lost.
		group.frees.fences = slices.DeleteFunc(group.frees.fences, func(f Fence) bool {
			return f.line != nil && launched.line != nil && f.line.dev == launched.line.dev
		})
	}
	for _, a := range l.blocks {
		block, effect := a.sharedUsage().shared, l.effects[a]
		switch block.lastWrite = launched; {
		case effect.overwrites && a.bornIn() == l.graph: // what it does not write was never more than scratch
			addSpans(&block.stale, block.uploaded.All())
			block.uploaded = spans.Set{}
		case effect.overwrites:
			addRange(&block.stale, a.addr, a.size)
		}
		for written := range effect.writes.All() {
			block.stale.Delete(written.Lo, written.Hi)
		}
		if born := a.bornIn(); born != nil && born != l.graph {
			addSpans(&block.uploaded, effect.writes.All())
		}
	}
}
