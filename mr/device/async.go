package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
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

	blocks mr.BlockTable[Ptr, driver.Addr] // each with its address before alignment
	held   mr.FenceQueue[driver.Addr]      // freed on a stream that could not take the free: a capturing or closed one

	mu     sync.Mutex // guards the fields below
	open   bool
	users  int      // blocks that have not gone back to the pool, and calls that use it outside the lock
	unseen mr.Uses  // frees on volatile streams, which the device does not wait for
	queued bool     // frees have been queued since the last wait
	stats  mr.Stats // what the table does not count
}

// NewAsync returns a resource over the driver's pool. Where there is none, it warns once and acts as [New] does.
// HIP's pool has known faults, which is why nothing uses it unasked.
func NewAsync(dev *mr.Device, opts AsyncOptions) (*Async, error) {
	if opts.InitialSize < 0 || opts.MaxIdle < 0 {
		return nil, fmt.Errorf("%w: InitialSize and MaxIdle cannot be negative", mr.ErrInvalidLayout)
	}
	a := &Async{plain: New(dev), open: true}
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
	if err := errors.Join(a.pool.dev.Accepts(mr.DeviceMemory, s), a.freeHeld(false)); err != nil {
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
		a.users++
		a.stats.Allocated.Add(units.RoundUp(l.Size, mr.DefaultAlign))
	})
	a.blocks.Add(p, l, base)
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
	if !a.queued && a.held.Waiter() == nil {
		return err
	}
	amended := *refusal
	amended.Wait = func(ctx context.Context) error { return a.Trim(ctx, 0) }
	return &amended
}

// Deallocate implements [mr.MemoryResource]. It does not wait, except for a block that is a plain allocation.
func (a *Async) Deallocate(p Ptr, l mr.Layout, s *mr.Stream) error {
	if _, _, ours := a.blocks.Lookup(p); !ours {
		return a.plain.Deallocate(p, l, s)
	}
	err := a.blocks.Free(p, l, func(base driver.Addr, _ mr.Uses) error { return a.free(base, s) })
	if err != nil {
		return err
	}
	var open bool
	a.update(func() {
		open, a.queued = a.open, true
		a.stats.Allocated.Remove(units.RoundUp(l.Size, mr.DefaultAlign))
	})
	if !open && a.held.Len() > 0 { // no later call will come
		_ = a.Trim(context.Background(), 0) // the free is done; if this fails, so will the next Close
	}
	return nil
}

// Close waits for queued work and gives the pool back. Live blocks are reported, and can still be freed.
// So is a block that an open graph holds, for which Close can be called again.
func (a *Async) Close() error {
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
		_ = a.pool.dev.Undo(a.pool.undo.Run) // the caller's own work is done, and it could not try again
	}
}

func (a *Async) update(change func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	change()
}
