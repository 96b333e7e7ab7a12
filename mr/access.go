package mr

// Every copy and fill is an access: it writes one region and may read another. It runs on the host or is queued on a
// stream, and either way holds the buffers against a free until it is among their uses.

import (
	"cmp"
	"context"
	"errors"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
)

// A region is a view without its types.
type region struct {
	addr  driver.Addr
	size  int
	kind  Kind
	dev   *Device
	owner *allocation // nil if it is in no buffer
}

func (r region) bytes() []byte { return raw.Slice[byte](r.addr, r.size) }

// onlyOnHost reports whether the CPU can touch the region and no driver is known to.
func (r region) onlyOnHost() bool {
	return r.kind == HostMemory || r.dev == nil && r.kind.HostVisible()
}

// An access has the zero region for a side that is a Go slice, or absent.
type access struct{ dst, src region }

func (x access) check() error { return cmp.Or(x.dst.check(), x.src.check()) }

// eachOwner visits the distinct allocations in the order in which they are locked.
func (x access) eachOwner(visit func(*allocation)) {
	first, second := x.dst.owner, x.src.owner
	if byAddress(first, second) > 0 {
		first, second = second, first
	}
	if first != nil && first != second {
		visit(first)
	}
	if second != nil {
		visit(second)
	}
}

func (x access) lock() {
	x.eachOwner(func(a *allocation) {
		if !a.touched.Load() {
			a.touched.Store(true)
		}
		a.access.RLock()
	})
}

func (x access) unlock() { x.eachOwner(func(a *allocation) { a.access.RUnlock() }) }

// await waits for s. For the nil stream it waits for all the work that the buffers know of.
func (x access) await(ctx context.Context, s *Stream) (err error) {
	if s != nil {
		return s.Synchronize(ctx)
	}
	x.eachOwner(func(a *allocation) {
		var queued Fence
		if err == nil {
			queued, err = a.queuedWork()
		}
		if err == nil {
			err = queued.Wait(ctx)
		}
		if err == nil && a.dev != nil && a.dev.witness != nil {
			a.dev.witness.AwaitedUses(a.addr)
		}
	})
	return cmp.Or(err, x.src.owner.checkLastWriter())
}

// onHost waits for s and then has the CPU or the driver touch r, one of the two regions. Waiting first keeps the long
// part cancellable: a queued copy could not be abandoned while it still points to Go memory.
func (x access) onHost(
	ctx context.Context, r region, s *Stream, direct func(), throughDriver func(driver.Device) error,
) error {
	if err := x.check(); err != nil || r.size == 0 {
		return err
	}
	if err := r.dev.Accepts(r.kind, s); err != nil {
		return err
	}
	if err := x.await(ctx, s); err != nil {
		return err
	}
	if err := x.lockAfterWrites(ctx); err != nil {
		return err
	}
	defer x.unlock()
	if err := cmp.Or(x.check(), x.src.checkReadable(nil)); err != nil {
		return err
	}
	residencies := x.residencies(s)
	if err := enterAll(residencies[:]); err != nil {
		return err
	}
	defer leaveAll(residencies[:])
	if dev := cmp.Or(r.dev, s.Device()); r.onlyOnHost() {
		direct()
	} else if err := dev.use(func() error { return throughDriver(dev.driver) }); err != nil {
		return err
	}
	x.dst.noteWritten(nil)
	return nil
}

// lockAfterWrites locks the buffers at a moment when no write that the user did not queue is unfinished.
func (x access) lockAfterWrites(ctx context.Context) error {
	for awaited := [2]Fence{}; ; {
		x.lock()
		last := [2]Fence{x.dst.lastWrite(), x.src.lastWrite()}
		if last == awaited {
			return nil
		}
		x.unlock()
		if err := cmp.Or(last[0].Wait(ctx), last[1].Wait(ctx)); err != nil {
			return err
		}
		awaited = last
	}
}

// onStream queues work on s, a stream that suits the region lead. For the nil stream it makes one, and waits.
func (x access) onStream(lead region, s *Stream, work func(driver.Device, driver.Stream) error) error {
	if s == nil {
		return x.onOwnStream(lead, work)
	}
	s, err := s.forWork()
	if err := cmp.Or(err, lead.dev.Accepts(lead.kind, s)); err != nil {
		return err
	}
	x.lock()
	defer x.unlock()
	residencies := x.residencies(s)
	if err := enterAll(residencies[:]); err != nil {
		return cmp.Or(x.check(), err)
	}
	defer leaveAll(residencies[:])
	if err := cmp.Or(x.check(), x.src.checkReadable(s), x.dst.followLastWrite(s), x.src.followLastWrite(s)); err != nil {
		return err
	}
	err = s.enqueue(func() error { return work(s.dev.driver, s.handle) })
	if errors.Is(err, ErrClosed) {
		return err
	}
	if err == nil {
		x.dst.noteWritten(s)
	}
	// The uses are added even after an error: part of the work may be queued.
	return errors.Join(err, x.dst.addUse(s, false), x.src.addUse(s, false),
		x.dst.noteResidentUse(residencies[0], s), x.src.noteResidentUse(residencies[1], s))
}

// followLastWrite makes s wait for the last write that the user did not queue. A captured use waits at its launch.
func (r region) followLastWrite(s *Stream) error {
	if s.Capturing() {
		return nil
	}
	return s.WaitFor(r.lastWrite())
}

func (x access) onOwnStream(lead region, work func(driver.Device, driver.Stream) error) error {
	if err := x.await(context.Background(), nil); err != nil {
		return err
	}
	own, err := lead.dev.NewStream()
	if err != nil {
		return err
	}
	defer own.close(true)
	err = x.onStream(lead, own, work)
	// The caller cannot wait for this stream, and takes the work to be over, so a passing fault needs a second try.
	if own.Synchronize(context.Background()) == nil {
		return err
	}
	if failure := own.Synchronize(context.Background()); failure != nil {
		return errors.Join(err, &UnfinishedError{Stream: own, Err: failure})
	}
	return err
}
