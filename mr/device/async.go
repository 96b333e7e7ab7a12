package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// AsyncOptions are the options of [NewAsync].
type AsyncOptions struct {
	// InitialSize is taken from the device at once, so that the first requests are fast.
	InitialSize int
	// MaxIdle is how many idle bytes the driver keeps when anything synchronizes. 0 means all.
	MaxIdle int
	// Shared uses the device's default pool, with the settings that others gave it, in place of a pool of our own.
	Shared bool
	// Logger gets the warning if the driver has no pools. Nil means [slog.Default].
	Logger *slog.Logger
}

// Async is the driver's own stream-ordered pool. Requests on the nil stream, which the driver cannot serve without
// waiting, get plain allocations as from [New].
type Async struct {
	plain mr.MemoryResource[Ptr]
	pool  *driverPool // nil if the driver has none

	mu     sync.Mutex // guards the fields below
	open   bool
	live   map[Ptr]asyncBlock
	held   []heldBlock // freed during a capture
	busy   int         // calls that use the pool outside the lock
	queued bool        // frees have been queued since the last wait
	stats  mr.Stats
}

type asyncBlock struct {
	layout mr.Layout
	base   driver.Addr // before alignment
}

type heldBlock struct {
	base  driver.Addr
	fence mr.Fence
}

// NewAsync returns a resource over the driver's pool. Where there is none, it warns once and acts as [New] does.
// HIP's pool has known faults, which is why nothing uses it unasked.
func NewAsync(dev *mr.Device, opts AsyncOptions) (*Async, error) {
	if opts.InitialSize < 0 || opts.MaxIdle < 0 {
		return nil, fmt.Errorf("%w: InitialSize and MaxIdle cannot be negative", mr.ErrInvalidLayout)
	}
	a := &Async{plain: New(dev), open: true, live: map[Ptr]asyncBlock{}}
	var err error
	if a.pool, err = newDriverPool(dev, opts); errors.Is(err, mr.ErrUnsupported) {
		cmp.Or(opts.Logger, slog.Default()).Warn("no stream-ordered pool; using plain allocation", "device", dev.String())
	} else if err != nil {
		return nil, err
	}
	return a, nil
}

var errAsyncClosed = fmt.Errorf("the async resource is %w", mr.ErrClosed)

// Allocate implements [mr.MemoryResource].
func (a *Async) Allocate(l mr.Layout, s *mr.Stream) (Ptr, error) {
	if err := l.Check(); err != nil || l.Size == 0 {
		return 0, err
	}
	if !a.enter(true) {
		return 0, errAsyncClosed
	}
	defer a.leave()
	if a.pool == nil || s == nil {
		p, err := a.plain.Allocate(l, s)
		return p, a.explain(err)
	}
	if err := errors.Join(a.pool.dev.Accepts(mr.DeviceMemory, s), s.Ready(), a.freeHeld()); err != nil {
		return 0, err
	}
	if err := checkForeignCapture(s); err != nil {
		return 0, err
	}
	base, err := a.pool.AllocAsync(a.pool.handle, l.Size+max(0, l.Alignment()-mr.DefaultAlign), s.Handle())
	if errors.Is(err, mr.ErrOutOfMemory) {
		a.update(func() { a.stats.Failures++ })
		return 0, a.explain(a.pool.dev.Refusal(l.Size, err))
	} else if err != nil {
		return 0, err
	}
	p := Ptr(units.RoundUp(base, l.Alignment()))
	a.update(func() {
		a.live[p] = asyncBlock{l, base}
		a.count(l, (*mr.Gauge).Add)
	})
	return p, nil
}

// checkForeignCapture keeps a block from ending up in someone else's graph.
func checkForeignCapture(s *mr.Stream) error {
	if !s.Volatile() {
		return nil
	}
	_, err := s.Fence()
	return err
}

// explain adds to a refusal the wait for queued frees, after which the driver can give their memory back.
func (a *Async) explain(err error) error {
	refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
	if !ok {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.queued {
		return err
	}
	amended := *refusal
	amended.Wait = func(ctx context.Context) error { return a.Trim(ctx, 0) }
	return &amended
}

// Deallocate implements [mr.MemoryResource]. It does not wait, except for a block that is a plain allocation.
func (a *Async) Deallocate(p Ptr, l mr.Layout, s *mr.Stream) error {
	if a.plain == nil {
		return errAsyncClosed
	}
	a.mu.Lock()
	block, ours := a.live[p]
	if !ours {
		a.mu.Unlock()
		return a.plain.Deallocate(p, l, s)
	}
	// The block leaves the table first: the driver may hand out its address before the free returns.
	delete(a.live, p)
	a.busy++
	a.mu.Unlock()
	defer a.leave()

	err := a.pool.dev.Accepts(mr.DeviceMemory, s)
	if !block.layout.Matches(l) {
		err = fmt.Errorf("%w: %#x was allocated as %+v, not %+v", mr.ErrInvalidLayout, uintptr(p), block.layout, l)
	}
	if err == nil {
		err = a.free(block.base, s)
	}
	a.update(func() {
		if err != nil {
			a.live[p] = block
			return
		}
		a.queued = true
		a.count(l, (*mr.Gauge).Remove)
	})
	return err
}

func (a *Async) free(base driver.Addr, s *mr.Stream) error {
	if s == nil {
		return a.pool.FreeAsync(base, a.pool.idle)
	}
	if s.Ready() == nil {
		if err := checkForeignCapture(s); err != nil {
			return err
		}
		return a.pool.FreeAsync(base, s.Handle())
	}
	f, err := s.Fence()
	if err != nil {
		return err
	}
	if f.HeldByGraph() {
		a.update(func() { a.held = append(a.held, heldBlock{base, f}) })
		return nil
	}
	return a.pool.freeAfter(base, f)
}

// freeHeld frees the held blocks whose work is done.
func (a *Async) freeHeld() (err error) {
	var held []heldBlock
	a.update(func() { held, a.held = a.held, nil })
	held = slices.DeleteFunc(held, func(b heldBlock) bool {
		done, failed := b.fence.Done()
		if done {
			failed = a.pool.FreeAsync(b.base, a.pool.idle)
		}
		err = cmp.Or(err, failed)
		return done && failed == nil
	})
	if len(held) > 0 {
		a.update(func() { a.held = append(a.held, held...) })
	}
	return err
}

// Trim waits for the device's queued work, and has the driver give back idle memory down to keep bytes.
func (a *Async) Trim(ctx context.Context, keep int) error {
	if a.pool == nil || !a.enter(false) {
		return nil
	}
	defer a.leave()
	a.update(func() { a.queued = false })
	err := a.pool.dev.Synchronize(ctx)
	if err == nil {
		err = errors.Join(a.freeHeld(), a.pool.flush(), a.pool.TrimPool(a.pool.handle, keep))
	}
	if err != nil {
		a.update(func() { a.queued = true })
	}
	return err
}

// Close waits for queued work and gives the pool back. Live blocks are reported, and can still be freed.
// If an open graph holds a block, call Close again after closing the graph.
func (a *Async) Close() error {
	var wasOpen bool
	a.update(func() { wasOpen, a.open = a.open, false })
	err := a.Trim(context.Background(), 0)
	if stats := a.Stats(); wasOpen && stats.Blocks.Current > 0 {
		err = errors.Join(err, fmt.Errorf("the async resource was closed with %d live blocks of %s in all",
			stats.Blocks.Current, units.Format(stats.Live.Current)))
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
	a.busy++
	return true
}

func (a *Async) leave() {
	a.mu.Lock()
	a.busy--
	last := a.pool != nil && !a.open && a.busy+len(a.live)+len(a.held) == 0
	if last {
		a.pool.destroyed = true
	}
	a.mu.Unlock()
	if last {
		_ = a.pool.destroy() // the caller's own work is done, and it could not try again
	}
}

func (a *Async) update(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
}

func (a *Async) count(l mr.Layout, change func(*mr.Gauge, int)) {
	change(&a.stats.Blocks, 1)
	change(&a.stats.Live, l.Size)
	change(&a.stats.Allocated, units.RoundUp(l.Size, mr.DefaultAlign))
}

// Device implements [mr.DeviceBinder].
func (a *Async) Device() *mr.Device { return mr.DeviceOf(a.plain) }

// Lookup implements [mr.Finder].
func (a *Async) Lookup(p Ptr) (mr.Block[Ptr], bool) {
	if found, ok := mr.Lookup(a.plain, p); ok {
		return found, true
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if block, ok := a.live[p]; ok {
		return mr.Block[Ptr]{Ptr: p, Layout: block.layout}, true
	}
	for start, block := range a.live {
		if p-start < Ptr(block.layout.Size) {
			return mr.Block[Ptr]{Ptr: start, Layout: block.layout}, true
		}
	}
	return mr.Block[Ptr]{}, false
}

// Stats implements [mr.StatsReporter]. Reserved is asked of the driver now, so its peak is the most that Stats has seen.
func (a *Async) Stats() mr.Stats {
	reserved := 0
	if a.pool != nil && a.enter(false) {
		reserved, _ = a.pool.PoolReserved(a.pool.handle) // 0 stands for unknown
		defer a.leave()
	}
	plain, _ := mr.StatsOf(a.plain)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stats.Reserved.Add(max(0, reserved-a.stats.Reserved.Current))
	a.stats.Reserved.Remove(a.stats.Reserved.Current - reserved)
	a.stats.Cached = max(0, reserved-a.stats.Allocated.Current)
	return a.stats.Plus(plain)
}

// ResetStats implements [mr.StatsResetter].
func (a *Async) ResetStats(which mr.Reset) {
	mr.ResetStats(a.plain, which)
	a.update(func() { a.stats.Reset(which) })
}
