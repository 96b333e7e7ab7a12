package mr

// Graphs that share a pool share its memory: what one capture has freed, the next may allocate. Two things keep that
// safe. The launches of a group run one after another. And a buffer that is born in the memory of an earlier graph is
// a shared block: that graph's launch leaves it stale, and it cannot be read until it has been written again.
//
// Locks are taken in this order: groups, allocations, a stream's gate, a graph. Several of one kind go by address.

import (
	"cmp"
	"fmt"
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
	mu         sync.Mutex          // guards the fields below, and is held throughout a launch
	footprints map[*Graph]*addrSet // what each graph has allocated, for as long as it may run
	lastLaunch Fence
	frees      Uses // the work that a launch might overtake on blocks that have been freed
}

type addrSet = spans.Map[struct{}]

func overlaps(set *addrSet, addr driver.Addr, size int) bool {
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
	gg.mu.Lock()
	defer gg.mu.Unlock()
	if gg.footprints[g] == nil {
		if gg.footprints == nil {
			gg.footprints = map[*Graph]*addrSet{}
		}
		gg.footprints[g] = new(addrSet)
		g.mu.Lock()
		g.groups = append(g.groups, gg)
		g.mu.Unlock()
	}
	gg.footprints[g].Put(int(addr), int(addr)+size, struct{}{})
}

// Follow makes later launches wait for f, the fence of a free outside any capture of a block that a graph allocated.
// Of a fence that is [Fence.Held], they wait for the work that has been queued.
func (gg *GraphGroup) Follow(f Fence) {
	gg.mu.Lock()
	defer gg.mu.Unlock()
	gg.frees.AddFence(f)
}

// Graphs returns the fence of each graph that is open or still running, as [Stream.ReuseFence] gives it in a capture.
func (gg *GraphGroup) Graphs() (fences []Fence) {
	gg.mu.Lock()
	defer gg.mu.Unlock()
	for g := range gg.footprints {
		if done, _ := g.fence().reuse().Done(); done { // a graph whose fence cannot be read may still run
			delete(gg.footprints, g)
		} else {
			fences = append(fences, g.fence().reuse())
		}
	}
	return fences
}

// Overwrites reports whether a graph of the group, other than the one whose fence is given, may write to a range.
func (gg *GraphGroup) Overwrites(addr driver.Addr, size int, except Fence) bool {
	writers, _ := gg.writers(addr, size, except.join)
	return len(writers) > 0
}

func (gg *GraphGroup) writers(addr driver.Addr, size int, except *join) (writers []*Graph, lastLaunch Fence) {
	gg.mu.Lock()
	defer gg.mu.Unlock()
	for g, footprint := range gg.footprints {
		if &g.work != except && overlaps(footprint, addr, size) {
			writers = append(writers, g)
		}
	}
	return writers, gg.lastLaunch
}

// A sharedBlock is the state of a buffer that lies in the scratch memory of another graph than its own.
type sharedBlock struct {
	stale      addrSet // the bytes that have been overwritten
	lastLaunch Fence   // the last that may have touched it; every other use follows that
}

// A graphEffect is what a launch does to a shared block.
type graphEffect struct {
	overwrites    bool
	reads, writes addrSet // it reads only what it has not written first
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

// findOverwriters makes a block that has just been allocated in g a shared one, if another graph may write there.
// No later graph can, since the block is live.
func (g *Graph) findOverwriters(a *allocation) {
	g.mu.Lock()
	groups := slices.Clone(g.groups)
	g.mu.Unlock()
	for _, group := range groups {
		if writers, lastLaunch := group.writers(a.addr, a.size, &g.work); len(writers) > 0 {
			a.access.Lock() // a launch may find it as soon as the first writer knows of it
			a.usage.Load().shared = &sharedBlock{lastLaunch: lastLaunch}
			for _, writer := range writers {
				writer.editEffect(a, func(e *graphEffect) { e.overwrites = true })
			}
			a.access.Unlock()
		}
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

var errStale = fmt.Errorf("%w: a graph that shares its private pool has run since it was last written", ErrOverwritten)

// checkReadable fails if work on s would read stale bytes. In a capture that is for each launch to decide.
func (r region) checkReadable(s *Stream) error {
	u := r.owner.sharedUsage()
	if u == nil {
		return nil
	}
	if g := s.capture(); g != nil {
		g.editEffect(r.owner, func(e *graphEffect) {
			var unwritten addrSet
			unwritten.Put(int(r.addr), int(r.addr)+r.size, struct{}{})
			for written := range e.writes.All() {
				unwritten.Delete(written.Lo, written.Hi)
			}
			for read := range unwritten.All() {
				e.reads.Put(read.Lo, read.Hi, struct{}{})
			}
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
		g.editEffect(r.owner, func(e *graphEffect) { e.writes.Put(int(r.addr), int(r.addr)+r.size, struct{}{}) })
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.shared.stale.Delete(int(r.addr), int(r.addr)+r.size)
}

// noteKernel notes that the region's address is given to a kernel, which nothing here can see. In the capture that made
// the buffer, the kernel is taken to produce its contents.
func (r region) noteKernel() {
	if u := r.owner.sharedUsage(); u != nil && r.owner.home.capture() == u.born {
		r.noteWritten(r.owner.home)
	}
}

// lastLaunch returns the fence that a use of the region must follow. The caller holds the allocation's access lock.
func (r region) lastLaunch() Fence {
	if u := r.owner.sharedUsage(); u != nil {
		return u.shared.lastLaunch
	}
	return Fence{}
}

// A sharedLaunch holds the locks on all that a launch shares with other graphs.
type sharedLaunch struct {
	groups  []*GraphGroup
	blocks  []*allocation
	effects map[*allocation]*graphEffect
}

func byAddress[T any](a, b *T) int {
	return cmp.Compare(uintptr(unsafe.Pointer(a)), uintptr(unsafe.Pointer(b)))
}

func (g *Graph) lockShared() (l sharedLaunch) {
	g.mu.Lock()
	l.groups = slices.Clone(g.groups)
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

// prepare refuses a launch that would read stale bytes, and makes s wait for all that the launch must not overtake.
func (l sharedLaunch) prepare(s *Stream) error {
	var before []Fence
	for _, a := range l.blocks {
		block, effect := a.sharedUsage().shared, l.effects[a]
		for read := range effect.reads.All() {
			if overlaps(&block.stale, driver.Addr(read.Lo), read.Hi-read.Lo) {
				return fmt.Errorf("the graph reads a buffer whose contents are lost: %w", errStale)
			}
		}
		if before = append(before, block.lastLaunch); effect.overwrites {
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
	for _, group := range l.groups {
		group.lastLaunch = launched
	}
	for _, a := range l.blocks {
		block, effect := a.sharedUsage().shared, l.effects[a]
		if block.lastLaunch = launched; effect.overwrites {
			block.stale.Put(int(a.addr), int(a.addr)+a.size, struct{}{})
		}
		for written := range effect.writes.All() {
			block.stale.Delete(written.Lo, written.Hi)
		}
	}
}
