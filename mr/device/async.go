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
	unseen []mr.Fence  // behind frees on volatile streams, which the device does not wait for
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

// released reports whether the block's graph is closed, so that only its launches stand in the way.
func (b heldBlock) released() bool { return !b.fence.HeldByGraph() }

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
	a = a.orClosed()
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
	if err := errors.Join(a.pool.dev.Accepts(mr.DeviceMemory, s), a.freeHeld()); err != nil {
		return 0, err
	}
	var base driver.Addr
	err := s.Enqueue(func(on driver.Stream) (err error) {
		base, err = a.pool.AllocAsync(a.pool.handle, l.Size+max(0, l.Alignment()-mr.DefaultAlign), on)
		return err
	})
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

// explain adds to a refusal the wait for queued frees, after which the driver can give their memory back.
func (a *Async) explain(err error) error {
	refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
	if !ok {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.queued && !slices.ContainsFunc(a.held, heldBlock.released) {
		return err
	}
	amended := *refusal
	amended.Wait = func(ctx context.Context) error { return a.Trim(ctx, 0) }
	return &amended
}

// Deallocate implements [mr.MemoryResource]. It does not wait, except for a block that is a plain allocation.
func (a *Async) Deallocate(p Ptr, l mr.Layout, s *mr.Stream) error {
	a = a.orClosed()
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

// Close waits for queued work and gives the pool back. Live blocks are reported, and can still be freed.
// If an open graph holds a block, call Close again after closing the graph.
func (a *Async) Close() error {
	a = a.orClosed()
	var wasOpen bool
	a.update(func() { wasOpen, a.open = a.open, false })
	err := a.Trim(context.Background(), 0)
	if stats := a.Stats(); wasOpen && stats.Blocks.Current > 0 {
		err = errors.Join(err, fmt.Errorf("the async resource was closed with %d live blocks of %s in all",
			stats.Blocks.Current, units.Format(stats.Live.Current)))
	}
	return err
}

// orClosed lets a nil resource act as the zero one does.
func (a *Async) orClosed() *Async {
	if a == nil {
		return new(Async)
	}
	return a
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
		_ = a.pool.dev.Undo(a.pool.destroy) // the caller's own work is done, and it could not try again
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
