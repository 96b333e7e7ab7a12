package adapt

// An Ordered keeps a freed block until a fence on all its uses completes, and then frees it upstream in host order.
// Nothing runs in the background: later calls collect what has finished.

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/undo"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// An Ordered is a resource whose free never waits, and whose blocks may be used on several streams.
// [StreamOrdered] and [MultiStream] make one. Close it to carry out the frees that it has put off.
type Ordered[P mr.Pointer] struct {
	upstream  mr.MemoryResource[P]
	dev       *mr.Device
	detector  *mr.BlockWatcher // nil unless the device is a simulator that detects races
	below     mr.Properties
	hidesWait mr.FreeWait // the wait in the upstream's free that it spares its callers
	tracksAll bool        // live has every block, and not only those given to UseOn

	closed    atomic.Bool
	uncounted atomic.Bool // see SkipLiveCheck
	mayPass   atomic.Bool // it is uncounted, open, and tracks only marked blocks; one load for the warm path
	liveBytes atomic.Int64
	recorded  atomic.Int64  // the blocks in live and putOff, so that a call with none takes no lock
	given     atomic.Uint64 // counts the frees that were put off and have reached the upstream
	inFlight  atomic.Int64  // those that are on their way there
	rounded   atomic.Int64  // the bytes in putOff, as a pool would round them
	hostWaits atomic.Int64

	live    liveBlocks[P, struct{}]
	putOff  mr.BlockTable[P, struct{}] // freed here, but not yet upstream
	waiting mr.FenceQueue[mr.Block[P]] // those of them whose work may not be done
	refused undo.Retries               // those that the upstream has refused

	joinOnce        sync.Once // at the first free that is put off, or else at Close
	leaveReclaimers func()    // nil unless it has joined them

	mu         sync.Mutex    // guards the fields below, and marking a block; taken before the queue's lock
	ready      []mr.Block[P] // those whose work is done
	readyBytes int
	failure    error // the first refusal by the upstream that has not been reported
}

// StreamOrdered makes the free of any resource non-blocking. If the resource's free may wait, as its [mr.Properties]
// say, every free is put off, at the price of an event. Over a pool it adds only what [MultiStream] does.
//
// Where the free may wait for every stream (a base resource on CUDA or HIP), memory goes back to the upstream only in
// Trim, in Close, and when [mr.AllocateContext] or [mr.Make] waits after a refusal. So that it does not fill the
// device, Allocate gives such a refusal once 1 GiB or 16,384 blocks are ready to go back. A [Limit] below sets a lower
// bound.
func StreamOrdered[P mr.Pointer](r mr.MemoryResource[P]) *Ordered[P] {
	o := MultiStream(r)
	o.tracksAll, o.hidesWait = true, o.below.FreeWaits
	return o
}

// MultiStream adds [Ordered.UseOn] to a resource whose free does not wait, such as a pool. Calls go straight through,
// with no lock and no event, while no block is marked. UseOn needs a resource that answers [mr.Lookup].
func MultiStream[P mr.Pointer](r mr.MemoryResource[P]) *Ordered[P] {
	dev, below := mr.DeviceOf(r), mr.PropertiesOf(r)
	return &Ordered[P]{
		upstream: orMissing(r), dev: dev, detector: dev.NewBlockWatcher(below), below: below, tracksAll: below.Owned(),
	}
}

// SkipLiveCheck leaves it to the upstream's Close to report live blocks, which spares each call an atomic operation.
func (o *Ordered[P]) SkipLiveCheck() {
	o.uncounted.Store(true)
	o.mayPass.Store(!o.tracksAll && !o.closed.Load())
}

// PassesThrough reports whether the adaptor has nothing to add to a call just now, so that a layer above may as well
// call the upstream. That needs [MultiStream] and SkipLiveCheck, and no block that is marked or waits to be freed.
func (o *Ordered[P]) PassesThrough() bool {
	return o.mayPass.Load() && o.recorded.Load() == 0
}

func (o *Ordered[P]) countLive(bytes int) {
	if !o.uncounted.Load() {
		o.liveBytes.Add(int64(bytes))
	}
}

var errOrderedClosed = fmt.Errorf("the stream-ordered adaptor is %w", mr.ErrClosed)

// Upstream returns the resource below.
func (o *Ordered[P]) Upstream() mr.MemoryResource[P] { return o.upstream }

// Properties implements [mr.PropertyReporter].
func (o *Ordered[P]) Properties() mr.Properties {
	properties := o.below
	if o.hidesWait != mr.WaitsForNothing {
		properties.FreeWaits = mr.WaitsForNothing
	}
	return properties
}

// Allocate gives finished frees to the upstream, and asks it for a block.
func (o *Ordered[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if o.tracksAll || o.recorded.Load() > 0 || o.closed.Load() {
		return o.allocateRecorded(l, s)
	}
	given := o.given.Load()
	p, err := o.upstream.Allocate(l, s)
	if err != nil {
		return 0, o.explain(err, given)
	}
	o.countLive(l.Size)
	return p, nil
}

func (o *Ordered[P]) allocateRecorded(l mr.Layout, s *mr.Stream) (P, error) {
	if o.closed.Load() {
		return 0, errOrderedClosed
	}
	if o.recorded.Load() > 0 && !l.Empty() {
		if err := o.makeRoom(l); err != nil {
			return 0, err
		}
	}
	ticket := ticketIf(o.below.Owned(), o.upstream)
	given := o.given.Load()
	p, err := o.upstream.Allocate(l, s)
	if err != nil {
		return 0, o.explain(err, given)
	}
	if o.tracksAll && !l.Empty() {
		if p, err = o.live.add(o, ticket, p, l, s, struct{}{}); err != nil {
			return 0, err
		}
		o.recorded.Add(1)
	}
	o.countLive(l.Size)
	return p, nil
}

// UseOn declares that work on s uses the block that p points into, so that its free through this adaptor takes effect
// only after the work queued on s by then. No stream is made to wait. For a volatile stream, call it after queueing the
// work. The zero pointer and the nil stream are ignored.
func (o *Ordered[P]) UseOn(p P, s *mr.Stream) error {
	if p == 0 || s == nil {
		return nil
	}
	if block, found := o.Lookup(p); found && !o.tracksAll {
		o.mu.Lock()
		if _, marked := o.live.Lookup(p); !marked {
			o.recorded.Add(1)
			o.live.table.Add(block.Ptr, block.Layout, struct{}{})
		}
		o.mu.Unlock()
	}
	return o.live.table.EditUses(p, func(uses *mr.Uses) error { return uses.Add(s) })
}

// Uses implements [mr.UseReporter].
func (o *Ordered[P]) Uses(addr driver.Addr) (mr.Fence, error) { return o.live.table.Uses(addr) }

// Deallocate frees a block behind the work queued on s and on the streams given to UseOn. It waits only after Close.
func (o *Ordered[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) (err error) {
	if !o.tracksAll && (o.recorded.Load() == 0 || !o.knows(p)) {
		err = o.upstream.Deallocate(p, l, s)
	} else {
		err = o.deallocateRecorded(p, l, s)
	}
	if err == nil {
		o.countLive(-l.Size)
	}
	return err
}

// Resize implements [mr.Resizer]. The bytes that a block loses go to the upstream at once, behind the block's uses.
func (o *Ordered[P]) Resize(c mr.Resizing[P]) error {
	if err := c.CheckAsked(o); err != nil {
		return err
	}
	if c.Change() > 0 && o.closed.Load() {
		return errOrderedClosed
	}
	if c.Change() > 0 && o.recorded.Load() > 0 {
		if err := o.makeRoom(mr.Layout{Size: c.Change()}); err != nil {
			return err
		}
	}
	given := o.given.Load()
	var err error
	if !o.tracksAll && (o.recorded.Load() == 0 || !o.knows(c.Ptr)) {
		err = c.PassTo(o.upstream)
	} else {
		err = o.live.table.Resize(c, func(note struct{}, uses mr.Uses) (_ struct{}, err error) {
			behindUses := c
			if c.Change() < 0 {
				if behindUses.Stream, err = uses.FreeStream(o.dev, c.Stream); err != nil {
					return note, err
				}
			}
			return note, behindUses.PassTo(o.upstream)
		})
	}
	if err != nil {
		return o.explain(err, given)
	}
	o.countLive(c.Change())
	return nil
}

func (o *Ordered[P]) knows(p P) bool {
	_, marked := o.live.Lookup(p)
	_, _, freed := o.putOff.Lookup(p)
	return marked || freed
}

func (o *Ordered[P]) deallocateRecorded(p P, l mr.Layout, s *mr.Stream) error {
	putOff := false
	err := o.live.table.Free(p, l, func(_ struct{}, uses mr.Uses) error {
		if err := o.dev.Accepts(p.Kind(), s); err != nil {
			return err
		}
		on, err := uses.FreeStream(o.dev, s)
		if err != nil {
			return err
		}
		// An owner below is given the free at once if it can take it, or it would have to keep the block when it ends.
		putOff = on != s && (!o.below.Owned() || o.below.FreeWaits != mr.WaitsForNothing) ||
			o.hidesWait == mr.WaitsForDevice || o.hidesWait == mr.WaitsForStream && s != nil
		if putOff {
			return o.putOffFree(mr.Block[P]{Ptr: p, Layout: l}, on)
		}
		if err = o.upstream.Deallocate(p, l, on); err == nil {
			o.recorded.Add(-1)
		}
		return err
	})
	if err == nil && putOff {
		o.collectAfterFree()
	}
	return err
}

// Lookup returns the live block that holds p. One whose free is put off is not live.
func (o *Ordered[P]) Lookup(p P) (mr.Block[P], bool) {
	if o.tracksAll || o.recorded.Load() > 0 && o.knows(p) {
		return o.live.Lookup(p)
	}
	return mr.Lookup(o.upstream, p)
}

// Stats returns the upstream's figures, in which the frees that are put off count as pending.
func (o *Ordered[P]) Stats() mr.Stats {
	_ = o.collect(true, o.hidesWait != mr.WaitsForDevice) // Trim and Close report it
	stats, known := mr.StatsOf(o.upstream)
	stats.HostWaits += int(o.hostWaits.Load())
	putOff := o.putOff.Stats()
	if !known {
		stats.Blocks.Current, stats.Pending = o.live.table.Stats().Blocks.Current, putOff.Live.Current
		stats.Live.Current = max(0, int(o.liveBytes.Load()))
		return stats
	}
	stats.Blocks.Remove(min(putOff.Blocks.Current, stats.Blocks.Current)) // a free may be landing just now
	stats.Live.Remove(min(putOff.Live.Current, stats.Live.Current))
	// The upstream may round less than a pool does, or more.
	bytes := max(0, stats.Allocated.Current-stats.Live.Current)
	if stats.Blocks.Current > 0 || putOff.Blocks.Current == 0 {
		bytes = min(bytes, int(o.rounded.Load()))
	}
	stats.Allocated.Remove(bytes)
	stats.Pending += bytes
	return stats
}

// ResetStats implements [mr.StatsResetter].
func (o *Ordered[P]) ResetStats(which mr.Reset) {
	if which&mr.Totals != 0 {
		o.hostWaits.Store(0)
	}
}
