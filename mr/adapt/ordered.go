package adapt

// An Ordered keeps a freed block until a fence on each of its streams completes, and then frees it upstream in host
// order. Nothing runs in the background: later calls collect what has finished.

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
)

// An Ordered is a resource whose free never waits, and whose blocks may be used on several streams.
// [StreamOrdered] and [MultiStream] make one. Close it to carry out the frees that it has put off.
type Ordered[P mr.Pointer] struct {
	upstream  mr.MemoryResource[P]
	dev       *mr.Device
	everyFree bool // the upstream's free waits for its stream, so all blocks are tracked and all frees put off
	freeWaits bool // it waits even in host order
	skipped   bool // some calls go round it, so lent means nothing

	closed  atomic.Bool
	lent    atomic.Int64  // bytes that callers hold
	tracked atomic.Int64  // len(blocks), so that the plain path takes no lock
	delayed atomic.Int64  // those of them that have been freed
	given   atomic.Uint64 // counts the frees that have reached the upstream

	mu         sync.Mutex // guards the fields below, and the blocks
	blocks     map[P]*orderedBlock[P]
	spare      []*orderedBlock[P]
	waiting    backlog[*orderedBlock[P]]
	ready      []*orderedBlock[P] // their work is done
	readyBytes int
	refused    []*orderedBlock[P] // by the upstream; tried again by Trim and Close
	failure    error              // the first such refusal that has not been reported
	inFlight   int                // being freed upstream now
	pending    int                // bytes of the delayed blocks
	frees      uint64             // numbers the delayed blocks
}

type orderedBlock[P mr.Pointer] struct {
	mr.Block[P]
	uses   []streamUse
	freed  uint64 // its number among the frees, or 0 while it is live
	fences int    // that have yet to complete
}

const (
	// maxSpareBlocks bounds the records kept for reuse.
	maxSpareBlocks = 256
	// Where giving a block back waits for the device, one wait is shared among this much.
	maxReadyBytes  = 1 << 30
	maxReadyBlocks = 1 << 14
)

// StreamOrdered makes the free of any resource non-blocking, at the price of an event for each.
//
// On a device whose own free may wait for every stream (Info.FreeWaits: CUDA, HIP), memory goes back to the upstream
// only in Trim, in Close, and when [mr.AllocateContext] or [mr.Make] waits after a refusal. So that it does not fill
// the device, Allocate gives such a refusal once 1 GiB or 16,384 blocks are ready to go back. A [Limit] below sets a
// lower bound.
func StreamOrdered[P mr.Pointer](r mr.MemoryResource[P]) *Ordered[P] {
	o := MultiStream(r)
	o.everyFree, o.freeWaits = true, o.dev != nil && o.dev.Info().FreeWaits
	return o
}

// MultiStream adds [Ordered.UseOn] to a resource whose free does not wait, such as a pool. Calls go straight through,
// with no lock and no event, while no block is marked. The resource must answer [mr.Lookup].
func MultiStream[P mr.Pointer](r mr.MemoryResource[P]) *Ordered[P] {
	return &Ordered[P]{upstream: r, dev: mr.DeviceOf(r), blocks: map[P]*orderedBlock[P]{}}
}

var errOrderedClosed = fmt.Errorf("the stream-ordered adaptor is %w", mr.ErrClosed)

func (o *Ordered[P]) valid() bool { return o != nil && o.upstream != nil }

// Upstream returns the resource below.
func (o *Ordered[P]) Upstream() mr.MemoryResource[P] {
	if o == nil {
		return nil
	}
	return o.upstream
}

// Allocate gives finished frees to the upstream, and asks it for a block.
func (o *Ordered[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if !o.valid() {
		return 0, errNoUpstream
	}
	if o.closed.Load() {
		return 0, errOrderedClosed
	}
	if o.delayed.Load() > 0 && l.Size > 0 {
		if err := o.makeRoom(l); err != nil {
			return 0, err
		}
	}
	given := o.given.Load()
	p, err := o.upstream.Allocate(l, s)
	if err != nil {
		return 0, o.explain(err, given)
	}
	o.lent.Add(int64(l.Size))
	if o.everyFree && l.Size > 0 {
		o.mu.Lock()
		o.track(mr.Block[P]{Ptr: p, Layout: l})
		o.mu.Unlock()
	}
	return p, nil
}

// track needs mu.
func (o *Ordered[P]) track(block mr.Block[P]) (b *orderedBlock[P]) {
	if last := len(o.spare) - 1; last >= 0 {
		b, o.spare = o.spare[last], o.spare[:last]
	} else {
		b = &orderedBlock[P]{}
	}
	b.Block = block
	o.insert(b)
	return b
}

// insert, remove and recycle need mu.
func (o *Ordered[P]) insert(b *orderedBlock[P]) {
	o.blocks[b.Ptr] = b
	o.tracked.Store(int64(len(o.blocks)))
}

func (o *Ordered[P]) remove(b *orderedBlock[P]) {
	delete(o.blocks, b.Ptr)
	o.tracked.Store(int64(len(o.blocks)))
}

func (o *Ordered[P]) recycle(b *orderedBlock[P]) {
	if len(o.spare) < maxSpareBlocks {
		clear(b.uses)
		*b = orderedBlock[P]{uses: b.uses[:0]}
		o.spare = append(o.spare, b)
	}
}

// Deallocate frees a block behind the work queued on s and on the streams given to UseOn. It waits only after Close.
func (o *Ordered[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if !o.valid() {
		return errNoUpstream
	}
	var err error
	if !o.everyFree && o.tracked.Load() == 0 {
		err = o.upstream.Deallocate(p, l, s)
	} else {
		err = o.deallocateTracked(p, l, s)
	}
	if err == nil {
		o.lent.Add(-int64(l.Size))
	}
	return err
}

func (o *Ordered[P]) deallocateTracked(p P, l mr.Layout, s *mr.Stream) error {
	if err := l.Check(); err != nil || p == 0 && l.Size == 0 {
		return err
	}
	b, delayed, err := o.beginFree(p, l, s)
	switch {
	case err != nil:
		return err
	case delayed:
		o.collectAfterFree()
		return nil
	}
	err = o.upstream.Deallocate(p, l, s)
	if b != nil {
		o.mu.Lock()
		defer o.mu.Unlock()
		if err != nil {
			o.insert(b)
		} else {
			o.recycle(b)
		}
	}
	return err
}

// beginFree delays the free, or else takes the block's record, if any, out of the table for the caller to free it.
func (o *Ordered[P]) beginFree(p P, l mr.Layout, s *mr.Stream) (b *orderedBlock[P], delayed bool, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch b = o.blocks[p]; {
	case b == nil && !o.everyFree:
		return nil, false, nil
	case b == nil || b.freed != 0:
		return nil, false, errNotLive(p)
	case !b.Layout.Matches(l):
		return nil, false, errOtherLayout(p, b.Layout, l)
	}
	if err := o.dev.Accepts(p.Kind(), s); err != nil {
		return nil, false, err
	}
	// A use in a capture counts as another stream's, since the graph may be launched on any.
	shared := slices.ContainsFunc(b.uses, func(u streamUse) bool { return u.stream != s || u.taken })
	if upstreamWaits := o.everyFree && (s != nil || o.freeWaits); !shared && !upstreamWaits {
		o.remove(b)
		return b, false, nil
	}
	return b, true, o.delay(b, s)
}

// delay needs mu.
func (o *Ordered[P]) delay(b *orderedBlock[P], s *mr.Stream) error {
	uses := b.uses // on failure b keeps only these
	if own := (streamUse{stream: s}); !slices.ContainsFunc(uses, own.same) {
		uses = append(uses, own)
	}
	for i := range uses {
		if err := uses[i].take(); err != nil {
			return err
		}
	}
	for _, use := range uses {
		o.waiting.add(use.stream.ID(), use.fence, b)
	}
	b.uses, b.fences = uses, len(uses)
	o.frees++
	b.freed = o.frees
	o.pending += b.Layout.Size
	o.delayed.Add(1)
	return nil
}

// Lookup returns the live block that holds p. One whose free is put off is not live.
func (o *Ordered[P]) Lookup(p P) (mr.Block[P], bool) {
	if !o.valid() {
		return mr.Block[P]{}, false
	}
	block, found := mr.Lookup(o.upstream, p)
	if o.tracked.Load() == 0 {
		return block, found
	}
	if found {
		p = block.Ptr
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	switch b := o.blocks[p]; {
	case b == nil:
		return block, found
	case b.freed != 0:
		return mr.Block[P]{}, false
	default:
		return b.Block, true
	}
}

// Stats returns the upstream's figures, in which the frees that are put off count as pending.
func (o *Ordered[P]) Stats() mr.Stats {
	if !o.valid() {
		return mr.Stats{}
	}
	_ = o.collect(!o.freeWaits) // Trim and Close report it
	stats, known := mr.StatsOf(o.upstream)
	o.mu.Lock()
	defer o.mu.Unlock()
	if !known {
		for _, b := range o.blocks {
			if b.freed == 0 {
				stats.Blocks.Current++
			}
		}
		stats.Live.Current, stats.Pending = max(0, int(o.lent.Load())), o.pending
		return stats
	}
	bytes := min(o.pending, stats.Live.Current, stats.Allocated.Current) // a free may be landing just now
	stats.Blocks.Remove(min(int(o.delayed.Load()), stats.Blocks.Current))
	stats.Live.Remove(min(o.pending, stats.Live.Current))
	stats.Allocated.Remove(bytes)
	stats.Pending += bytes
	return stats
}
