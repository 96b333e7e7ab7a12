package pool

// A request that the fast path cannot serve climbs a ladder, from the cheapest step to the dearest:
//
//  1. a free block of its own lane, or a clean one;
//  2. the same after collecting finished frees, or a run of such blocks;
//  3. more memory from the backing, which is better than making one stream wait for another;
//  4. step 2 again, now sparing no lane;
//  5. blocks of other lanes, behind a wait on the stream;
//  6. more memory, paid for with idle memory: chunks are given back, pages are moved;
//  7. all this again after the pressure callbacks, in refusal.go.

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/blocks"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
)

// maxBlock is more than any machine has, and leaves sums of a few sizes far from overflow.
const maxBlock = 1 << 60

type request struct {
	want        int // as asked
	size, align int // multiples of the unit
	tag         blocks.Tag
	stream      *mr.Stream
	desperate   bool  // MaxSplitSize no longer counts
	trouble     error // from a fence; it may explain a refusal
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

// allocate is the slow path. It takes the lock.
func (e *engine) allocate(l mr.Layout, s *mr.Stream) (int, error) {
	if err := l.Check(); err != nil || l.Size == 0 {
		return 0, err
	}
	if err := e.admit(s); err != nil {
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
	if err := e.noteGraphs(s); err != nil {
		return 0, err
	}
	if e.watch.requests > 0 {
		e.look(&r)
	}
	e.laneOf(s).missed = true
	id := e.fit(&r)
	if id == 0 {
		var err error
		if id, err = e.insist(&r); err != nil {
			return 0, err
		}
		e.adoptClean(e.laneOf(s))
	}
	e.table.Publish(id, r.want, r.tag)
	e.noteCaptured(id, s)
	return e.table.At(id).Addr, nil
}

// admit returns an error unless the pool may allocate on s. It needs no lock.
func (e *engine) admit(s *mr.Stream) error {
	if err := e.dev.Accepts(e.kind, s); err != nil {
		return err
	}
	if e.private != nil && s.Capturing() && !s.Closed() {
		return nil
	}
	return s.Ready()
}

// climb takes steps 2 to 6, and returns a held block for r.
func (e *engine) climb(r *request) (blocks.ID, error) {
	if max(r.size, r.align) > maxBlock {
		return 0, errFull
	}
	overSoftLimit := e.opts.SoftLimit > 0 && e.stats.Reserved.Current+r.size > e.opts.SoftLimit
	if id := e.gather(r, overSoftLimit); id != 0 {
		return id, nil
	}
	if overSoftLimit && !e.transit.freeWaits {
		if err := e.backing.shrink(max(e.opts.SoftLimit-r.size, 0)); err != nil {
			return 0, err
		}
	}
	id, err := e.backing.grow(*r)
	if !errors.Is(err, mr.ErrOutOfMemory) {
		return e.shape(id, r), err
	}

	r.desperate = true
	if e.rivalry > 0 && e.lazy {
		e.startWatch()
	}
	if id := e.gather(r, true); id != 0 {
		return id, nil
	}
	if id, failure := e.takeBehindWait(r); id != 0 || failure != nil {
		return id, failure
	}
	if r.size > max(e.maxSize, e.stats.Reserved.Current)-e.table.Bytes.Current || e.cached() == 0 {
		return 0, err
	}
	id, err = e.backing.rearrange(*r)
	return e.shape(id, r), err
}

// cached returns the bytes in free blocks.
func (e *engine) cached() int {
	return e.stats.Reserved.Current - e.table.Bytes.Current - e.stats.Pending
}

// shape cuts r's block from new memory, if there is any, and leaves the rest to r's lane.
func (e *engine) shape(id blocks.ID, r *request) blocks.ID {
	if id == 0 {
		return 0
	}
	return e.cut(id, r, e.laneOf(r.stream).heap.Young())
}

func (e *engine) cut(id blocks.ID, r *request, rest blocks.Owner) blocks.ID {
	b := e.table.At(id)
	from := units.RoundUp(b.Addr, r.align)
	if e.keepsWhole(r) {
		return e.table.Cut(id, from, b.End(), rest)
	}
	return e.table.Cut(id, from, from+r.size, rest)
}

// fit holds the smaller of the first fits in r's own heap and in the clean one.
func (e *engine) fit(r *request) blocks.ID {
	id := e.firstFit(e.laneOf(r.stream).heap, r)
	if clean := e.firstFit(e.clean.heap, r); id == 0 || clean != 0 && e.table.At(clean).Size < e.table.At(id).Size {
		id = clean
	}
	if id == 0 {
		return 0
	}
	return e.cut(id, r, e.table.At(id).Owner)
}

func (e *engine) firstFit(h *blocks.Heap, r *request) blocks.ID {
	// Few blocks that are barely large enough are aligned too. After some tries, skip to those that must do.
	const tries = 16
	misaligned := 0
	for _, least := range [...]int{r.size, r.size + r.align - blocks.Unit} {
		for id := range e.table.From(h, least) {
			b := e.table.At(id)
			if units.RoundUp(b.Addr, r.align)+r.size > b.End() {
				if misaligned++; misaligned == tries {
					break
				}
			} else if e.suits(b, r) {
				return id
			}
		}
		if misaligned < tries {
			break
		}
	}
	return 0
}

// keepsWhole reports whether r takes all of whatever block it gets.
func (e *engine) keepsWhole(r *request) bool {
	return e.private != nil && e.private.noSplit ||
		e.opts.MaxSplitSize > 0 && r.size >= e.opts.MaxSplitSize && !r.desperate
}

// suits reports whether the options let r have a block that is large enough.
func (e *engine) suits(b *blocks.Block, r *request) bool {
	const defaultWaste = 20 << 20
	switch limit := e.opts.MaxSplitSize; {
	case e.graphsForbid(b.Addr, r.stream):
		return false
	case limit == 0 || r.desperate || b.Size < limit:
		return true
	default:
		return r.size >= limit && b.Size-r.size < cmp.Or(e.opts.MaxUnsplitWaste, defaultWaste)
	}
}

// gather collects finished frees, and holds a place for r that needs no wait.
func (e *engine) gather(r *request, thorough bool) blocks.ID {
	ln := e.laneOf(r.stream)
	// Its blocks are r's already. They need be clean only to merge with other streams', or for the backing to take them.
	spared := ln
	if e.rivalry > 0 || thorough && !e.backing.takesBusy(r.stream) {
		spared = nil
	}
	r.trouble = e.collect(spared, thorough)
	if id := e.fit(r); id != 0 {
		return id
	}
	if ln.heap == e.clean.heap || !ln.sealed && e.clean.heap.Empty() {
		return 0 // with one owner there are no runs
	}
	q := r.search(func(o blocks.Owner) bool { return e.isAtHand(o, ln) })
	site := e.table.Improve(blocks.Site{}, ln.heap, &q)
	if site.First == 0 || e.graphsForbid(site.Addr, r.stream) || e.opts.MaxSplitSize > 0 && !r.desperate {
		return 0
	}
	var buffer [8]blocks.Piece
	return e.table.Fuse(e.table.Claim(buffer[:0], site, &q))
}

func (r *request) search(usable func(blocks.Owner) bool) blocks.Search {
	return blocks.Search{Size: r.size, Align: r.align, Usable: usable}
}

// isAtHand reports whether a lane can use an owner's blocks without waiting.
func (e *engine) isAtHand(o blocks.Owner, ln *lane) bool {
	return o == e.clean.heap.Young() || o == ln.heap.Young() || o == ln.heap.Old()
}

// canWaitFor reports whether s could be made to wait for the work on an owner's blocks.
func (e *engine) canWaitFor(o blocks.Owner, s *mr.Stream) bool {
	if s == nil || s.Capturing() || !o.Free() {
		return false
	}
	ln := e.laneOwning(o) // after a thorough collection, a lane that is not sealed has refused to give a fence
	return ln == e.clean || ln.stream == s || ln.sealed && !ln.stream.Capturing() && !ln.seal.HeldByGraph()
}

// takeBehindWait holds a place for r among the blocks of any lanes, and makes r's stream wait for their work.
// Whoever gets the memory next comes after that stream, and so after that work too.
func (e *engine) takeBehindWait(r *request) (blocks.ID, error) {
	q := r.search(func(o blocks.Owner) bool { return e.canWaitFor(o, r.stream) })
	var site blocks.Site
	for _, ln := range e.all {
		if ln.sealed {
			site = e.table.Improve(site, ln.heap, &q)
		}
	}
	if site.First == 0 || e.graphsForbid(site.Addr, r.stream) {
		return 0, nil
	}
	pieces := e.table.Claim(nil, site, &q)
	awaited := map[blocks.Owner]bool{}
	for _, piece := range pieces {
		if awaited[piece.Owner] {
			continue
		}
		awaited[piece.Owner] = true
		if _, err := e.waitFor(piece.Owner, r.stream); err != nil {
			e.table.Unclaim(pieces)
			return 0, err
		}
	}
	return e.table.Fuse(pieces), nil
}

// waitFor orders s after the work on an owner's blocks, and returns the fence on that work.
func (e *engine) waitFor(o blocks.Owner, s *mr.Stream) (mr.Fence, error) {
	f, err := e.fenceOf(o)
	if err != nil || e.isAtHand(o, e.laneOf(s)) {
		return f, err
	}
	if err := s.WaitFor(f); err != nil {
		return f, err
	}
	e.stats.StreamWaits++
	return f, nil
}

// room returns how far the pool may grow.
func (e *engine) room() (int, error) {
	room := e.maxSize - e.stats.Reserved.Current
	if e.opts.Headroom > 0 {
		free, err := e.dev.FreeMemory()
		if err != nil {
			return 0, err
		}
		room = min(room, free-e.opts.Headroom)
	}
	return max(room-e.transit.incoming, 0), nil
}

// reserveInitial takes the lock.
func (e *engine) reserveInitial() error {
	size := min(units.RoundUp(e.opts.InitialSize, blocks.Unit), e.maxSize&^(blocks.Unit-1))
	if p, paged := e.backing.(*pages); paged {
		size = min(size, e.maxSize&^(p.size-1))
	}
	if size == 0 {
		return nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	r := request{size: size, align: blocks.Unit} // it wants nothing, so it gets no more than its size
	id, err := e.backing.grow(r)
	if errors.Is(err, mr.ErrOutOfMemory) {
		r.want = size
		return e.refusal(&r, err)
	}
	if err == nil {
		e.table.Put(id, e.clean.heap.Young())
	}
	return err
}

// Grow tries to enlarge a live block to size bytes where it lies, for work queued on s from now on. It reports
// whether it did; the block's layout then has the new size. It takes only cached memory, and no adaptor above the
// pool learns of it.
func (p *Pool[P]) Grow(ptr P, l mr.Layout, size int, s *mr.Stream) (bool, error) {
	e, grown := p.engine(), mr.Layout{Size: size, Align: l.Align}
	if err := errors.Join(l.Check(), grown.Check(), e.admit(s)); err != nil {
		return false, err
	}
	if size < l.Size {
		return false, fmt.Errorf("%w: a block cannot grow from %d bytes to %d", mr.ErrInvalidLayout, l.Size, size)
	}
	r := e.newRequest(grown, s)
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.ready(); err != nil {
		return false, err
	}
	id, err := e.find(int(ptr), l)
	if err != nil {
		return false, err
	}
	ln, b := e.laneOf(s), *e.table.At(id)
	end, right := b.Addr+r.size, e.table.At(b.Right)
	if b.Tag&tagLent != 0 || end > b.End() && (!e.isAtHand(right.Owner, ln) || end > right.End()) {
		return false, nil
	}
	e.table.Hold(id)
	if end > b.End() {
		e.table.Cut(b.Right, b.End(), end, right.Owner)
		e.table.Join(id)
	}
	e.table.Publish(id, size, b.Tag)
	return true, nil
}
