package pool

// A request that the fast path cannot serve tries these steps in order, from the cheapest to the most costly:
//
//  1. a free block of its own stream cache, or an idle one;
//  2. the same after collecting finished frees, or a run of such blocks;
//  3. more memory from the backing, which is better than making one stream wait for another;
//  4. step 2 again, now ignoring the stream caches' allowances;
//  5. blocks of other stream caches, behind a wait on the stream;
//  6. more memory, paid for with free memory: chunks are given back, pages are moved;
//  7. steps 2 to 6 again after the pressure callbacks, in refusal.go.

import (
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// maxBlock is more than any machine has, and leaves sums of a few sizes far from overflow.
const maxBlock = 1 << 60

type request struct {
	want         int // the size that the caller asked for
	size, align  int // multiples of the unit
	tag          blocks.Tag
	stream       *mr.Stream
	growthFailed bool  // so every cache is collected, and MaxSplitSize no longer counts
	fenceErr     error // from reading or taking a fence; it may explain a refusal

	upstreamMayHelp bool // waiting for calls to the upstream may still help
}

// errFull is a backing's refusal to grow past the pool's cap or into its headroom.
var errFull = fmt.Errorf("the pool is %w", mr.ErrOutOfMemory)

func (e *engine) newRequest(l mr.Layout, s *mr.Stream) request {
	size := l.Size
	if e.opts.Round != nil {
		size = max(size, min(e.opts.Round(size), maxBlock))
	}
	return request{
		want: l.Size, size: units.RoundUp(size, blocks.Unit), align: max(l.Align, blocks.Unit),
		tag: tagOf(l.Align), stream: s,
	}
}

// allocate is the slow path of Allocate. It takes the lock.
func (e *engine) allocate(l mr.Layout, s *mr.Stream) (int, error) {
	if err := l.Check(); err != nil || l.Size == 0 {
		return 0, err
	}
	if err := e.checkStream(s); err != nil {
		return 0, err
	}
	r := e.newRequest(l, s)

	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.ready(); err != nil {
		return 0, err
	}
	if e.table.Full() {
		return 0, e.refusal(&r, errors.New("a pool holds at most 22 million blocks"))
	}
	graph, err := e.noteGraphs(s)
	if err != nil {
		return 0, err
	}
	if e.packing.requests > 0 {
		e.packBeforeRequest(&r)
	}
	e.cacheOf(s).missed = true
	id := e.takeFit(&r)
	if id == 0 {
		if id, err = e.findWithRetries(&r); err != nil {
			return 0, err
		}
		e.adoptIdleBlocks(e.cacheOf(s))
	}
	e.table.Publish(id, r.want, r.tag)
	if e.properties.Owned() {
		e.record(id, blockNote{stream: s, graph: graph})
		e.noteCaptured(id, s)
	}
	return e.table.At(id).Addr, nil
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

// findOrGrow takes steps 2 to 6 once, and returns a held block for r.
func (e *engine) findOrGrow(r *request) (blocks.ID, error) {
	if max(r.size, r.align) > maxBlock {
		return 0, errFull
	}
	overSoftLimit := e.opts.SoftLimit > 0 && e.stats.Reserved.Current+r.size > e.opts.SoftLimit
	if id := e.collectUntilFit(r); id != 0 {
		return id, nil
	}
	if id := e.collectAndFit(r, overSoftLimit); id != 0 {
		return id, nil
	}
	if overSoftLimit && !e.calls.freeWaits {
		r.fenceErr = e.collect(nil, true)
		if err := e.backing.shrink(max(e.opts.SoftLimit-r.size, 0)); err != nil {
			return 0, err
		}
	}
	e.noteGrowth(r)
	id, err := e.backing.grow(*r)
	if !errors.Is(err, mr.ErrOutOfMemory) {
		return e.cutFromNew(id, r), err
	}

	r.growthFailed = true
	if e.contention > 0 && e.reusesAtOnce {
		e.startTightPacking()
	}
	if id := e.collectAndFit(r, true); id != 0 {
		return id, nil
	}
	if id, failure := e.takeFromOtherStreams(r); id != 0 || failure != nil {
		return id, failure
	}
	if r.size > max(e.maxSize, e.stats.Reserved.Current)-e.table.Bytes.Current || e.cached() == 0 {
		return 0, err
	}
	id, err = e.backing.reclaimAndGrow(*r)
	return e.cutFromNew(id, r), err
}

// cached returns the bytes in free blocks.
func (e *engine) cached() int {
	return e.stats.Reserved.Current - e.table.Bytes.Current - e.stats.Pending
}

// room returns how many bytes the pool may still take, within its cap and its headroom.
func (e *engine) room() (int, error) {
	room := e.maxSize - e.stats.Reserved.Current
	if e.opts.Headroom > 0 {
		free, err := e.dev.FreeMemory()
		if err != nil {
			return 0, err
		}
		room = min(room, free-e.opts.Headroom)
	}
	return max(room-e.calls.incoming, 0), nil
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
	r := request{size: size, align: blocks.Unit} // with want 0, the backing adds no spare room
	id, err := e.backing.grow(r)
	if errors.Is(err, mr.ErrOutOfMemory) {
		r.want = size
		return e.refusal(&r, err)
	}
	if err == nil {
		e.table.Put(id, e.idle.heap.Young())
	}
	return err
}

// Grow tries to enlarge a live block to size bytes where it lies, for work queued on s from now on. It reports
// whether it did; the block's layout then has the new size. It takes only cached memory, and leaves alone a block that
// has been exported or that an owner may end. No adaptor above the pool learns of it, so it is for blocks that came
// straight from the pool.
func (p *Pool[P]) Grow(ptr P, l mr.Layout, size int, s *mr.Stream) (bool, error) {
	grown := mr.Layout{Size: size, Align: l.Align}
	if err := errors.Join(l.Check(), grown.Check(), p.checkStream(s)); err != nil {
		return false, err
	}
	if size < l.Size {
		return false, fmt.Errorf("%w: a block cannot grow from %d bytes to %d", mr.ErrInvalidLayout, l.Size, size)
	}
	r := p.newRequest(grown, s)
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.ready(); err != nil {
		return false, err
	}
	id, err := p.find(int(ptr), l)
	if err != nil {
		return false, err
	}
	cache, b := p.cacheOf(s), *p.table.At(id)
	end, right := b.Addr+r.size, p.table.At(b.Right)
	if b.Tag&tagRecorded != 0 || end > b.End() && (!p.usableWithoutWait(right.Owner, cache) || end > right.End()) {
		return false, nil
	}
	p.table.Hold(id)
	if end > b.End() {
		p.table.Cut(b.Right, b.End(), end, right.Owner)
		p.table.Join(id)
	}
	p.table.Publish(id, size, b.Tag)
	return true, nil
}
