// Package pool has the sub-allocators: resources that take memory in large pieces and hand it out in small ones.
//
// A [Pool] serves any size in constant time, and keeps what is freed for the next request. [New] makes one over chunks
// from any upstream resource. [NewPaged] makes one over the driver's virtual memory, where fragmentation costs
// addresses and not memory. A [Private] pool serves streams that are being captured into graphs.
//
// Three simpler shapes compose with these: an [Arena] for scratch, a [Fixed] pool for blocks of one size, and [Route],
// which chooses a resource by size.
package pool

// One engine drives every Pool, Private and Fixed. Its parts, a file each:
//
//	pool.go           the fast path: one lock and one call into the block table; tag.go keeps it that short
//	stream_cache.go   the free blocks that only one stream may reuse
//	collect.go        making free blocks idle once their work is done, so that any stream may reuse them
//	allowance.go      what a stream cache may keep from that
//	allocate.go       the steps that a request takes when the fast path misses
//	place.go          finding room among the free blocks
//	room.go           how much the pool may grow
//	refusal.go        retries, pressure callbacks, and the out-of-memory error with its wait function
//	free.go           frees that need a fence
//	resize.go         changing the size of a live block where it lies
//	records.go        blocks with an export or a claim
//	detector.go       telling the simulator's race detector of blocks
//	trim.go           giving memory back; idle_timer.go does so unasked
//	chunks.go         the backing that takes memory from an upstream; upstream_calls.go tracks the calls to it
//	chunks_release.go giving chunks back; chunks_unasked.go does so when they are of no more use
//	pages.go          the backing that maps pieces; supply.go chooses them
//	creation.go       making pieces; few_pieces.go keeps their number down where handles are scarce
//	mapping.go        mapping pieces; unmapping.go takes them away again
//	growable.go       blocks with addresses of their own; growable_spare.go keeps and gives back what they do not need
//	own_pages.go      mapping pieces at addresses that are settled already, for those blocks and for a wake
//	sleep.go, wake.go taking all memory from under the blocks and putting it back; backup.go saves their contents
//	followers.go      the pools and arenas over a paged pool, which sleep with it
//	siblings.go       giving idle memory to the device's other pools, and asking them for theirs
//	early_moves.go    moving pieces to save memory, before the pool is full
//	tight_packing.go  packing better when memory is short
//	inspect.go        statistics and segments; active.go keeps the peak of what is live or pending
//	children.go       the private pools over a pool, and who holds its memory; watch.go reports segments as they change
//	adjoin.go         placing the chunks of a private pool side by side in a paged one
//	private.go        what a Private pool adds for graphs; checkpoint.go saves and restores its live blocks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"sync"

	"github.com/gpumr/gpumr/internal/poll"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// A Pool is a stream-ordered resource that keeps freed memory for reuse. Once it is warm, allocating and freeing
// device memory on one stream makes no driver call and no Go allocation.
type Pool[P mr.Pointer] struct{ typedEngine[P] }

// typedEngine adds the pointer type to an engine. [Pool] and [Private] both embed it, so its exported methods and the
// engine's are the ones that the two have in common.
type typedEngine[P mr.Pointer] struct {
	engine
	upstream mr.MemoryResource[P]
}

// engine is a pool without its pointer type. Its exported methods take mu. The caller of any other method holds mu,
// unless the method says otherwise.
type engine struct {
	// Fixed when the pool is made.
	backing       backing
	dev           *mr.Device
	kind          mr.Kind
	opts          Options
	reusesAtOnce  bool          // a stream may reuse its frees at once, as the CPU never touches them
	private       *privateState // nil in an ordinary pool
	stopIdleTimer func()        // nil without an idle timeout
	properties    mr.Properties
	sleep         *sleepState      // nil unless the pool is paged
	reclaimer     *mr.Reclaimer    // nil unless the device's other pools may ask for its idle memory
	leaveSiblings func()           // nil if it has no reclaimer
	detector      *mr.BlockWatcher // nil unless the device is a simulator that detects races

	mu    sync.Mutex // guards the fields below, and those of the backing
	table blocks.Table
	streamCaches
	maxSize           int
	closed            bool
	pending           mr.FenceQueue[pendingBlock]
	records           mr.BlockTable[address, blockNote]
	exports           int                    // how many exports have not ended
	onPressure        []*func(size int) bool // replaced, never changed in place
	children          []*Child               // the private pools over this one; also replaced
	expected          []*expectedChunk       // of the private pools over a paged one
	calls             upstreamCalls
	device            deviceRoom
	watchers          []*func(mr.SegmentChange) // also replaced
	active            activity
	packing           tightPacking
	allocationsAtTick int                 // the count of allocations when the idle timer last fired
	followed          map[*sleepState]int // the bytes of its chunks that lie in each paged pool
	surplus           int                 // the bytes that are mapped for growable blocks beyond their sizes
	stats             mr.Stats            // what the table does not count
}

// A backing is where an engine's memory comes from. Its methods may release the lock for a while.
type backing interface {
	// tidy gives back, before a growth for r, memory that is of no more use.
	tidy(r *request) error
	// preferredSize returns how many bytes grow would like to take for r.
	preferredSize(r *request) int
	// grow takes more memory, outside the device's margin, and returns a held block for r.
	grow(r *request) (blocks.ID, error)
	// reclaimAndGrow is grow for a pool that is full. It pays with free memory: it gives back chunks, or moves pieces.
	// If that is not enough, it may be allowed the margin.
	reclaimAndGrow(r *request, withMargin bool) (blocks.ID, error)
	// canMoveBusy reports whether reclaimAndGrow can pay, for a request on s, with memory that work may still use.
	canMoveBusy(s *mr.Stream) bool
	// shrink gives back idle memory until at most keep bytes are reserved, or ctx ends.
	shrink(ctx context.Context, keep int) error
	// shrinkUnasked is shrink during an allocation, which must not wait for queued work. It spares chunks of size
	// bytes or more.
	shrinkUnasked(keep, size int) error
	// stop ends the backing's own work, as the pool closes.
	stop()
	// releasable returns how much of a run shrink could give back once the run is idle.
	releasable(run blocks.Run) int
	// segments returns the segments in address order.
	segments() []blocks.Segment
	// mappings returns the pages under a live block that is to be exported, if the backing maps any.
	mappings(addr, size int) ([]mr.Mapping, error)
	// pageSize returns the size of the smallest piece that it maps, or 0.
	pageSize() int
	// grantPeer lets a device use the memory that the driver's peer switch does not cover.
	grantPeer(peer *mr.Device) error
	// shrinkWaits reports whether shrink has memory to give back, and would wait for the whole device to do so.
	shrinkWaits() bool
	// compact packs the memory that s can use at once better, if the backing can move it. It reports no failure.
	compact(s *mr.Stream)
}

// New makes a pool that takes chunks from upstream. Close it when it is no longer needed.
func New[P mr.Pointer](upstream mr.MemoryResource[P], opts Options) (*Pool[P], error) {
	p := new(Pool[P])
	if _, err := p.initChunks(upstream, opts); err != nil {
		return nil, err
	}
	return p.start()
}

func (e *engine) init(dev *mr.Device, kind mr.Kind, opts Options) error {
	if err := opts.Check(kind); err != nil {
		return err
	}
	if opts.Headroom > 0 && dev == nil {
		return errHeadroomNeedsDevice
	}
	e.dev, e.kind, e.opts = dev, kind, opts
	e.reusesAtOnce = !kind.HostVisible() || opts.Scratch
	e.properties.ReusesInStreamOrder = e.reusesAtOnce
	e.detector = dev.NewBlockWatcher(e.properties)
	e.maxSize = cmp.Or(opts.MaxSize, math.MaxInt)
	e.endTightPacking()
	e.table.Init()
	e.initCaches()
	return nil
}

// start takes the initial memory and starts the idle timer.
func (p *Pool[P]) start() (*Pool[P], error) {
	if err := p.reserveInitial(); err != nil {
		return nil, errors.Join(err, p.dev.Undo(p.Close))
	}
	p.joinSiblings()
	if p.opts.IdleTimeout > 0 {
		p.stopIdleTimer = poll.Every(p.opts.IdleTimeout, p.releaseIdle)
	}
	return p, nil
}

// ready returns an error unless the pool is open and awake.
func (e *engine) ready() error {
	if !e.closed && e.asleep() {
		return mr.ErrAsleep
	}
	return e.checkOpen()
}

func (e *engine) checkOpen() error {
	if e.closed {
		return fmt.Errorf("the pool is %w", mr.ErrClosed)
	}
	return nil
}

// Allocate returns a block for work queued on s from now on. It never waits for queued work. Only a [Private] pool
// accepts a stream that is being captured.
func (p *typedEngine[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	// Separate tests, each with its own jump, compile to half the instructions of one condition.
	id, size := mr.StreamID(0), l.Size
	if s != nil {
		if s.Closed() {
			goto slow
		}
		if s.Capturing() {
			goto slow
		}
		id = s.ID()
	}
	if uint(l.Size-1)/maxBlock|uint(l.Align|l.Room) != 0 { // one test lets the usual request by
		if uint(l.Size-1)/maxBlock != 0 || uint(l.Align) > maxBlock || l.Align&(l.Align-1)|l.Room != 0 {
			goto slow
		}
	}
	l.Room = 0 // as it is already, but now it need not be saved across the calls below
	if p.opts.Round != nil {
		size = p.rounded(size)
	}
	if !p.mu.TryLock() {
		p.lockContended()
	}
	if cache := p.fastCaches[id%fastCacheSlots]; cache != nil && cache.stream == s && size < p.packing.slowFrom {
		h := cache.heap
		// A cache that took every better fit from the idle heap would soon outgrow its allowance.
		if !p.table.Common().Empty() && (size > cache.allowed || p.packing.requests > 0) {
			h = p.table.BetterFit(h, size)
		}
		var addr int
		if l.Align <= blocks.Unit {
			addr = p.table.Take(h, size, l.Size, smallTag(l.Align))
		} else {
			addr = p.table.TakeAligned(h, size, l.Size, l.Align, tagOf(l.Align))
		}
		if addr != 0 {
			if cache.allocated = true; h == cache.heap {
				cache.credit += units.RoundUp(size, blocks.Unit)
			}
			if p.detector != nil {
				return P(p.tellAllocatedAndUnlock(addr, cache)), nil
			}
			p.mu.Unlock()
			return P(addr), nil
		}
	}
	p.mu.Unlock()
slow:
	addr, err := p.allocate(l, s)
	return P(addr), err
}

// Deallocate frees a block behind the work queued, or captured, on s, without waiting for it. It refuses a pointer that
// is not the start of a live block, and a layout other than the block's.
func (p *typedEngine[P]) Deallocate(ptr P, l mr.Layout, s *mr.Stream) error {
	id, tag := mr.StreamID(0), smallTag(0)
	if s != nil {
		if s.Capturing() {
			goto slow
		}
		id = s.ID()
	}
	if l.Align|l.Room != 0 { // a bad size matches no block
		if l.Align < 0 || l.Align&(l.Align-1)|l.Room != 0 {
			goto slow
		}
		tag = tagOf(l.Align)
	}
	l.Room = 0 // as in Allocate
	if !p.mu.TryLock() {
		p.lockContended()
	}
	if cache := p.fastCaches[id%fastCacheSlots]; cache != nil && cache.stream == s && cache.unfenced {
		if live := p.table.Bytes.Current; p.table.Free(cache.heap, int(ptr), l.Size, tag) {
			if cache.credit -= live - p.table.Bytes.Current; cache.credit < 0 {
				p.noteCreditSpent(cache)
			}
			if p.detector != nil {
				p.tellFreedAndUnlock(int(ptr), l.Size, s)
				return nil
			}
			p.mu.Unlock()
			return nil
		}
	}
	p.mu.Unlock()
slow:
	return p.deallocate(int(ptr), l, s)
}

// SetMaxSize changes the cap on reserved bytes; 0 means none. Lowering it stops growth and gives nothing back:
// that is Trim's job.
func (p *Pool[P]) SetMaxSize(size int) error {
	if size < 0 {
		return fmt.Errorf("%w: the maximum size %d is negative", mr.ErrInvalidLayout, size)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.checkOpen(); err != nil {
		return err
	}
	p.maxSize = cmp.Or(size, math.MaxInt)
	return nil
}

// MaxSize returns the cap on reserved bytes, or 0 if there is none.
func (p *Pool[P]) MaxSize() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.maxSize == math.MaxInt {
		return 0
	}
	return p.maxSize
}

// Upstream returns the resource that chunks come from, or nil for a paged pool.
func (p *typedEngine[P]) Upstream() mr.MemoryResource[P] { return p.upstream }

// Properties implements [mr.PropertyReporter].
func (e *engine) Properties() mr.Properties { return e.properties }

// GrantPeer lets peer use a paged pool's present and future pages. Use [mr.GrantPeer], which covers chunks too.
func (p *Pool[P]) GrantPeer(peer *mr.Device) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.checkOpen(); err != nil {
		return err
	}
	return p.backing.grantPeer(peer)
}

// Device returns the device of the pool's memory, or nil if it is tied to none.
func (p *Pool[P]) Device() *mr.Device { return p.dev }

// lockContended takes the lock for the fast path, whose sections last nanoseconds. Parking a goroutine and waking it
// costs a hundred times that, so it first lets others run a few times.
func (e *engine) lockContended() {
	for range 16 {
		if runtime.Gosched(); e.mu.TryLock() {
			return
		}
	}
	e.mu.Lock()
}

// unlocked runs f, which may be the user's code, with the lock released.
func (e *engine) unlocked(f func()) {
	e.mu.Unlock()
	defer e.mu.Lock()
	f()
}
