package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumr/gpumr/internal/poll"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// AsyncOptions are the options of [NewAsync].
type AsyncOptions struct {
	// InitialSize is taken from the device at once, so that the first requests are fast.
	InitialSize int
	// MaxIdle is how many idle bytes to keep, whatever is live. 0 means all. An excess is given back once it has been
	// idle for 0.1 to 0.2 s, or when the statistics are read. That takes a goroutine, until Close. Shared overrides it.
	MaxIdle int
	// SoftLimit is a size beyond which idle memory is given back whenever the resource grows.
	SoftLimit int
	// Headroom is how much of the device to leave free for others. A request that is sure to take it is refused. The
	// driver may still grow into it, by its own rounding or while other streams' frees are queued.
	Headroom int
	// IdleTimeout gives back memory that has not been needed for this long. That takes a goroutine, until Close.
	IdleTimeout time.Duration
	// Shared uses the device's default pool, with the settings that others gave it, in place of a pool of our own.
	Shared bool
	// Logger gets the warning if the driver has no pools. Nil means [slog.Default].
	Logger *slog.Logger
}

// Async is the driver's own stream-ordered pool. Requests on the nil stream, which the driver cannot serve without
// waiting, get plain allocations as from [New]. Where [driver.Info.Overcommits] holds, both go by the free bytes, as
// [mr.Device.Admit] says.
type Async struct {
	plain mr.MemoryResource[Ptr]
	pool  *driverPool // nil if the driver has none

	headroom  int
	softLimit atomic.Int64
	bound     idleBound
	reclaimer *mr.Reclaimer // nil if the driver has no pool
	stops     []func()      // of the timers, and of the reclaimer

	blocks mr.BlockTable[Ptr, driver.Addr] // each with its address before alignment
	held   mr.FenceQueue[heldBlock]        // freed on a stream that could not take the free: a capturing or closed one

	reading sync.Mutex // keeps the answers about the pool's size in order; taken before mu

	mu     sync.Mutex // guards the fields below
	open   bool
	users  int     // blocks that have not gone back to the pool, and calls that use it outside the lock
	unseen mr.Uses // frees on volatile streams, which the device does not wait for
	queued bool    // frees have been queued since the last wait
	stats  mr.Stats
	pooled pooledSums
	active activeSums
}

// NewAsync returns a resource over the driver's pool. Where there is none, it warns once and acts as [New] does.
// HIP's pool has known faults, which is why nothing uses it unasked.
func NewAsync(dev *mr.Device, opts AsyncOptions) (*Async, error) {
	if min(opts.InitialSize, opts.MaxIdle, opts.SoftLimit, opts.Headroom) < 0 || opts.IdleTimeout < 0 {
		return nil, fmt.Errorf("%w: an option of the async resource is negative", mr.ErrInvalidLayout)
	}
	a := &Async{plain: New(dev), open: true, headroom: opts.Headroom}
	a.softLimit.Store(int64(opts.SoftLimit))
	if !opts.Shared { // there, what is in none of our blocks may be in another library's
		a.bound.limit = min(opts.MaxIdle, dev.Info().Memory)
	}
	err := a.makeRoom(opts.InitialSize, true)
	if err != nil {
		return nil, err
	}
	if a.pool, err = newDriverPool(dev, opts); errors.Is(err, mr.ErrUnsupported) {
		cmp.Or(opts.Logger, slog.Default()).Warn("no stream-ordered pool; using plain allocation", "device", dev.String())
	} else if err != nil {
		return nil, err
	}
	a.readReserved()
	if a.pool != nil {
		a.joinSiblings()
	}
	if a.pool != nil && opts.IdleTimeout > 0 {
		a.stops = append(a.stops, poll.Every(opts.IdleTimeout, a.releaseIdle))
	}
	if a.pool != nil && a.bound.limit > 0 {
		a.stops = append(a.stops, poll.Every(maxIdlePeriod, a.endIdlePeriod))
	}
	return a, nil
}

var errAsyncClosed = fmt.Errorf("the async resource is %w", mr.ErrClosed)

// Allocate implements [mr.MemoryResource].
func (a *Async) Allocate(l mr.Layout, s *mr.Stream) (Ptr, error) {
	if err := l.CheckFixed(); err != nil || l.Size == 0 {
		return 0, err
	}
	if !a.enter(true) {
		return 0, errAsyncClosed
	}
	defer a.leave()
	allocate := a.allocatePooled
	if a.pool == nil || s == nil {
		allocate = a.allocatePlain
	}
	p, err := allocate(l, s)
	// Any other driver takes back its pool's idle memory itself, before it refuses.
	if errors.Is(err, mr.ErrOutOfMemory) && a.Device().Info().Overcommits {
		a.giveBack(0)
		p, err = allocate(l, s)
	}
	if short := shortfall(err); short > 0 && a.Device().Yield(short, a.reclaimer) {
		p, err = allocate(l, s)
	}
	return p, a.offerReclaim(a.explain(err))
}

func (a *Async) allocatePlain(l mr.Layout, s *mr.Stream) (Ptr, error) {
	a.catchUp()
	if err := a.makeRoom(paddedSize(l), false); err != nil {
		return 0, err
	}
	p, err := a.plain.Allocate(l, s)
	a.readReserved() // the driver may have taken the memory from its pool
	if err == nil {
		a.countPlain(l, (*mr.Gauge).Add)
	}
	return p, err
}

func (a *Async) allocatePooled(l mr.Layout, s *mr.Stream) (Ptr, error) {
	if err := errors.Join(a.pool.dev.Accepts(mr.DeviceMemory, s), a.freeHeld(false)); err != nil {
		return 0, err
	}
	if a.pool.shrinks {
		a.readReserved() // or growing back would look like no change
	}
	size := pooledSize(l)
	if err := a.makeRoom(size, true); err != nil {
		return 0, err
	}
	ask := a.mustAskAfter(size)
	base, err := a.pool.allocate(l, s)
	grew := (ask || err != nil) && a.readReserved() > 0
	if errors.Is(err, mr.ErrOutOfMemory) {
		return 0, a.pool.dev.Refusal(l.Size, err)
	} else if err != nil {
		return 0, err
	}
	p := Ptr(units.RoundUp(base, l.Alignment()))
	a.update(func() {
		a.users++
		a.countBlock(l, size, (*mr.Gauge).Add)
		a.pooled.allocated += size
		a.pooled.recentPeak = max(a.pooled.recentPeak, a.pooled.allocated)
		a.bound.peak = max(a.bound.peak, a.pooled.allocated)
	})
	a.blocks.Add(p, l, base)
	if grew {
		a.afterGrowth()
	}
	return p, nil
}

// explain counts a refusal, and adds the figures and the wait for queued frees, after which the driver can give their
// memory back.
func (a *Async) explain(err error) error {
	refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
	if !ok {
		return err
	}
	amended, now := *refusal, a.figures()
	amended.Live, amended.Cached, amended.Pending = now.Live.Current, now.Cached, now.Pending
	amended.NoteReserved(now.Reserved.Current)
	if a.held.AllHeld() { // otherwise the caller can wait, and there may be a block for each of many streams
		for b, f := range a.held.All() {
			amended.NotePending(f, b.size)
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stats.Failures++
	if a.queued || a.held.Waiter() != nil {
		amended.Wait = func(ctx context.Context) error {
			a.update(func() { a.stats.Retries++ })
			return a.Trim(ctx, 0)
		}
	}
	return &amended
}

// Deallocate implements [mr.MemoryResource]. It does not wait, except for a block that is a plain allocation.
func (a *Async) Deallocate(p Ptr, l mr.Layout, s *mr.Stream) error {
	if _, _, ours := a.blocks.Lookup(p); !ours {
		err := a.plain.Deallocate(p, l, s)
		if err == nil && p != 0 {
			a.countPlain(l, (*mr.Gauge).Remove)
		}
		return err
	}
	size := pooledSize(l)
	err := a.blocks.Free(p, l, func(base driver.Addr, _ mr.Uses) error { return a.free(heldBlock{base, size}, s) })
	if err != nil {
		return err
	}
	var open, tooMuchIdle bool
	a.update(func() {
		open, a.queued = a.open, true
		a.countBlock(l, size, (*mr.Gauge).Remove)
		a.pooled.allocated -= size
		tooMuchIdle = a.overMaxIdle()
	})
	if open && tooMuchIdle {
		a.bound.watchFree(s)
	}
	if !open && a.held.Len() > 0 { // no later call will come
		_ = a.Trim(context.Background(), 0) // the free is done; if this fails, so will the next Close
	}
	return nil
}

// Close waits for queued work and gives the pool back. Live blocks are reported, and can still be freed.
// So is a block that an open graph holds, for which Close can be called again.
func (a *Async) Close() error {
	for _, stop := range a.stops {
		stop()
	}
	var wasOpen bool
	a.update(func() { wasOpen, a.open = a.open, false })
	err := a.Trim(context.Background(), 0)
	if wasOpen {
		err = errors.Join(err, a.Stats().CheckClose("async resource"))
	}
	if err == nil && a.held.Len() > 0 {
		err = fmt.Errorf("%w: an open graph still holds a block of the async resource", mr.ErrCapturing)
	}
	return err
}

// enter keeps the driver's pool alive until leave. It fails if that is gone, or if the caller needs the resource open.
func (a *Async) enter(needOpen bool) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if needOpen && !a.open || a.pool != nil && a.pool.destroyed {
		return false
	}
	a.users++
	return true
}

func (a *Async) leave() {
	a.mu.Lock()
	a.users--
	last := a.pool != nil && !a.open && a.users == 0
	if last {
		a.pool.destroyed = true
	}
	a.mu.Unlock()
	if last {
		a.reading.Lock()
		a.noteReserved(0)
		a.reading.Unlock()
		_ = a.pool.dev.Undo(a.pool.undo.Run) // the caller's own work is done, and it could not try again
	}
}

func (a *Async) update(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
}
