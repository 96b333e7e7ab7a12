package pool

// A request that the fast path cannot serve tries these steps in order, from the cheapest to the most costly:
//
//  1. a free block of its own stream cache, or an idle one;
//  2. the same after collecting finished frees, or a run of such blocks;
//  3. more memory from the backing, which is better than making one stream wait for another;
//  4. step 2 again, now ignoring the stream caches' allowances;
//  5. blocks of other stream caches, behind a wait on the stream;
//  6. more memory, paid for with free memory: chunks are given back, pieces are moved;
//  7. steps 4 to 6 again, with ever more stream caches, and at last with the device's margin; see room.go;
//  8. all of that again after the device's other pools and the pressure callbacks have been asked, in refusal.go.

import (
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// maxBlock is more than any machine has, and leaves sums of a few sizes far from overflow.
const maxBlock = 1 << 60

type request struct {
	want         int // the size that the caller asked for
	size, align  int // multiples of the unit
	tag          blocks.Tag
	stream       *mr.Stream
	reach        int   // how many stream caches it looks at
	growthFailed bool  // so MaxSplitSize no longer counts
	fenceErr     error // from reading or taking a fence; it may explain a refusal

	upstreamRefused bool // the last chunk that was asked for
	upstreamMayHelp bool // waiting for calls to the upstream may still help
}

// errFull is a backing's refusal to grow by more than there is room for.
var errFull = fmt.Errorf("the pool is %w", mr.ErrOutOfMemory)

// rounded applies Options.Round, which is the user's code, so the caller does not hold the lock.
func (e *engine) rounded(size int) int { return max(size, min(e.opts.Round(size), maxBlock)) }

func (e *engine) newRequest(l mr.Layout, s *mr.Stream) request {
	size := l.Size
	if e.opts.Round != nil {
		size = e.rounded(size)
	}
	return request{
		want: l.Size, size: units.RoundUp(size, blocks.Unit), align: max(l.Align, blocks.Unit),
		tag: tagOf(l.Align), stream: s, reach: reachFor(size),
	}
}

// allocate is the slow path of Allocate. It takes the lock.
func (e *engine) allocate(l mr.Layout, s *mr.Stream) (int, error) {
	if e.pagedBacking() == nil && l.Room != 0 {
		return 0, l.CheckFixed()
	}
	if err := l.Check(); err != nil || l.Empty() {
		return 0, err
	}
	if err := e.checkStream(s); err != nil {
		return 0, err
	}
	if l.Room > 0 {
		return e.pagedBacking().allocateGrowable(l, s)
	}
	r := e.newRequest(l, s)

	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.ready(); err != nil {
		return 0, err
	}
	if e.table.Full() {
		return 0, e.refusal(new(r), errors.New("a pool holds at most 22 million blocks"))
	}
	graph, err := e.noteGraphs(s)
	if err != nil {
		return 0, err
	}
	if r.size >= e.packing.slowFrom {
		if e.packBeforeRequest(&r); e.ready() != nil {
			return 0, e.ready()
		}
	}
	if max(r.size, r.align) > maxBlock {
		return 0, e.refusal(new(r), errFull)
	}
	e.cacheOf(s).allocated = true
	var id blocks.ID
	if len(e.expected) > 0 {
		if id, err = e.pagedBacking().placeExpected(new(r)); err != nil {
			return 0, err
		}
	}
	if id == 0 {
		id = e.takeFit(&r)
	}
	if id == 0 {
		e.noteMiss(e.cacheOf(s))
		if id = e.collectAndFit(&r, false); id == 0 {
			// Only the copy goes to Go's heap, so a request that gets no further allocates nothing there.
			if id, err = e.findWithRetries(new(r)); err != nil {
				e.finishClose()
				return 0, err
			}
		}
		e.adoptIdleBlocks(e.cacheOf(s))
	}
	e.table.Publish(id, r.want, r.tag)
	if e.properties.Owned() {
		e.record(id, blockNote{stream: s, graph: graph})
		e.noteCaptured(id, s)
	}
	addr := e.table.At(id).Addr
	e.detector.Allocated(driver.Addr(addr), l.Size, s)
	return addr, nil
}

// checkStream returns an error unless the pool may allocate on s. It needs no lock.
func (e *engine) checkStream(s *mr.Stream) error {
	if err := e.dev.Accepts(e.kind, s); err != nil {
		return err
	}
	if e.private != nil && s.Capturing() && !s.Closed() {
		return nil
	}
	return s.Ready()
}

// findOrGrow takes steps 3 to 7 once, and returns a held block for r.
func (e *engine) findOrGrow(r *request) (blocks.ID, error) {
	if id, err := e.prepareToGrow(r); id != 0 || err != nil {
		return id, err
	}
	id, err := e.backing.grow(r)
	if !errors.Is(err, mr.ErrOutOfMemory) {
		return id, err
	}
	return e.findWhenFull(r, err)
}

// prepareToGrow takes the steps before a growth that release the lock. It returns a held block if one has turned up.
func (e *engine) prepareToGrow(r *request) (blocks.ID, error) {
	if e.growthIsNeedless(r) {
		e.noteNeedlessGrowth()
		if id := e.collectAndFit(r, true); id != 0 { // small blocks that streams have kept may be what splits it
			return id, nil
		}
	}
	if limit := e.opts.SoftLimit; limit > 0 && e.stats.Reserved.Current+r.size > limit {
		if id := e.collectAndFit(r, true); id != 0 {
			return id, nil
		}
		r.fenceErr = e.collect(nil, r.reach)
		if err := e.backing.shrinkUnasked(max(limit-r.size, 0), maxBlock); err != nil {
			return 0, err
		}
	}
	if err := e.backing.tidy(r); err != nil {
		return 0, err
	}
	if err := e.askFreeMemory(max(r.size, e.backing.preferredSize(r))); err != nil {
		return 0, err
	}
	for {
		if err := e.ready(); err != nil {
			return 0, err
		}
		if id := e.takeFitOrRun(r); id != 0 || !e.shareGrowth(r) {
			return id, nil
		}
	}
}

// findWhenFull takes steps 4 to 7 for a request that the backing has refused for the given cause.
func (e *engine) findWhenFull(r *request, cause error) (blocks.ID, error) {
	r.growthFailed = true
	if e.contention > 0 && e.reusesAtOnce {
		e.startTightPacking()
	}
	for ; ; r.reach *= 4 {
		if err := e.ready(); err != nil {
			return 0, err
		}
		if r.size-e.room(true) > e.stats.Reserved.Current-e.table.Bytes.Current {
			return 0, cause // it would not fit if every free had finished
		}
		if r.reach >= len(e.busy) {
			r.reach = everyCache
		}
		if id := e.collectAndFit(r, true); id != 0 {
			return id, nil
		}
		if id, err := e.takeFromOtherStreams(r); id != 0 || err != nil {
			return id, err
		}
		if r.reach == everyCache {
			if err := e.spareMargin(r, r.size-e.cached()-e.surplus); err != nil {
				return 0, err
			}
		}
		id, err := e.backing.reclaimAndGrow(r, r.reach == everyCache)
		if !errors.Is(err, mr.ErrOutOfMemory) {
			return id, err
		}
		if !errors.Is(err, errFull) || errors.Is(err, errCaptureBegan) {
			cause = err
		}
		if r.reach == everyCache {
			return 0, cause
		}
	}
}

// cached returns the bytes in free blocks, while the pool is awake.
func (e *engine) cached() int {
	return e.stats.Reserved.Current - e.table.Bytes.Current - e.stats.Pending - e.surplus
}

// reserveInitial grows a new pool to Options.InitialSize. It takes the lock.
func (e *engine) reserveInitial() error {
	size := min(units.RoundUp(e.opts.InitialSize, blocks.Unit), e.maxSize&^(blocks.Unit-1))
	if page := e.backing.pageSize(); page > 0 {
		size = min(size, e.maxSize&^(page-1))
	}
	if size == 0 {
		return nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.askFreeMemory(size); err != nil {
		return err
	}
	r := request{size: size, align: blocks.Unit} // with want 0, the backing adds no spare room
	id, err := e.backing.reclaimAndGrow(&r, true)
	if errors.Is(err, mr.ErrOutOfMemory) {
		r.want = size
		return e.refusal(&r, err)
	}
	if err == nil {
		e.table.Put(id, e.idle.heap.Young())
	}
	return err
}
