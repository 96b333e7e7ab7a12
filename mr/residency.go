package mr

// A pool that sleeps takes the memory from under its addresses, and work that touched them then would kill the device.
// A buffer cannot ask its resource about that, since a view may have none, and a graph knows only addresses. So the
// addresses themselves are registered, and every copy, fill and launch enters their residency while it is being queued.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr/driver"
)

// A Residency says whether there is memory behind some addresses of a device. It is for a resource that can take the
// memory away from its live blocks and put it back, as a paged pool does to sleep.
type Residency struct {
	dev *Device

	mu        sync.Mutex // guards the fields below
	suspended bool
	entered   int           // the calls that are queueing work on the addresses
	left      chan struct{} // closed when the last of them has left; nil unless Suspend waits for that
	drops     int
	retained  int // the calls of Retain that have not been undone

	usesMu sync.Mutex // guards unseen, and may be held across driver calls
	unseen Uses       // work on the addresses that waiting for the device's streams would miss
}

// NewResidency returns a residency with no addresses, which is not suspended.
func (d *Device) NewResidency() *Residency { return &Residency{dev: d} }

// Add gives the residency size addresses from addr, which it has until Remove is called for them.
func (r *Residency) Add(addr driver.Addr, size int) {
	g := r.dev.group
	g.mu.Lock()
	defer g.mu.Unlock()
	g.residencies.Put(int(addr), int(addr)+size, r)
}

// Remove undoes an Add. Call it before the driver can hand out the addresses again.
func (r *Residency) Remove(addr driver.Addr, size int) {
	g := r.dev.group
	g.mu.Lock()
	defer g.mu.Unlock()
	g.residencies.Delete(int(addr), int(addr)+size)
}

// ResidencyOf returns the residency that has an address of the device's back end, or nil.
func (d *Device) ResidencyOf(addr driver.Addr) *Residency {
	if d == nil || d.group == nil {
		return nil
	}
	d.group.mu.RLock()
	defer d.group.mu.RUnlock()
	span, _ := d.group.residencies.At(int(addr))
	return span.Value
}

// Suspend makes copies, fills and graph launches that use the addresses fail with [ErrAsleep], until Resume is called,
// even if Suspend fails. It then waits for the work that may use them: all that has been queued on the open streams of
// the GPUs with the given ordinals, and copies and launches on others. On a volatile stream it waits only for the work
// that has been declared. It fails with [ErrUnsupported] while the residency is retained.
func (r *Residency) Suspend(ctx context.Context, ordinals ...int) error {
	r.mu.Lock()
	var left <-chan struct{}
	if r.suspended = true; r.entered > 0 {
		left = listen(&r.left)
	}
	retained := r.retained
	r.mu.Unlock()
	if retained > 0 {
		return fmt.Errorf("%w: the pool cannot sleep while other libraries retain %d of its blocks",
			ErrUnsupported, retained)
	}
	if left != nil {
		select {
		case <-left:
		case <-ctx.Done():
			return ctx.Err()
		}
	}

	r.usesMu.Lock()
	unseen := r.unseen.clone()
	r.usesMu.Unlock()
	for _, dev := range r.dev.group.withOrdinals(ordinals) {
		// A peer that is lost runs no more work.
		if err := dev.Synchronize(ctx); err != nil && (dev.Same(r.dev) || !errors.Is(err, ErrDeviceLost)) {
			return err
		}
		for _, s := range dev.volatileStreams() {
			unseen.AddFence(s.line.latest())
		}
	}
	queued, err := unseen.queued()
	if err != nil {
		return err
	}
	return queued.Wait(ctx)
}

func (d *Device) volatileStreams() []*Stream {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(d.streams)), func(s *Stream) bool { return !s.volatile })
}

// Resume lets work use the addresses again. The resource says whether it has dropped what they held.
func (r *Residency) Resume(dropped bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.suspended = false; dropped {
		r.drops++
	}
}

// Drops returns how often the contents have been dropped, for a layer that keeps bytes of its own among them.
// That of a nil residency is 0.
func (r *Residency) Drops() int {
	if r == nil {
		return 0
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.drops
}

// Retain makes Suspend fail until Release is called, for a block that another library uses in work which nothing here
// could wait for or stop. It fails with [ErrAsleep] if it is too late for that. Calls nest, and do nothing for a nil
// residency.
func (r *Residency) Retain() error {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.suspended {
		return ErrAsleep
	}
	r.retained++
	return nil
}

// Release undoes one call of Retain.
func (r *Residency) Release() {
	if r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.retained--
	}
}

// enterAll keeps the memory of some residencies in place until leaveAll is called, or fails if one has none. Those that
// are nil are skipped, here and in the functions below.
func enterAll(residencies []*Residency) error {
	for i, r := range residencies {
		if r != nil && !r.enter() {
			leaveAll(residencies[:i])
			return ErrAsleep
		}
	}
	return nil
}

func (r *Residency) enter() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.suspended {
		r.entered++
	}
	return !r.suspended
}

func leaveAll(residencies []*Residency) {
	for _, r := range residencies {
		if r != nil {
			r.mu.Lock()
			if r.entered--; r.entered == 0 {
				broadcast(&r.left)
			}
			r.mu.Unlock()
		}
	}
}

// residencies returns those of an access's two sides. The stream, which may be nil, stands in for an unknown device.
func (x access) residencies(s *Stream) (both [2]*Residency) {
	for i, r := range [...]region{x.dst, x.src} {
		if r.kind == DeviceMemory {
			both[i] = cmp.Or(r.dev, s.Device()).ResidencyOf(r.addr)
		}
	}
	return both
}

// noteResidentUse follows work on s that uses the region, whose residency is given. If the region is in a buffer, the
// buffer has recorded the use, and so taken a volatile stream's fence.
func (r region) noteResidentUse(residency *Residency, s *Stream) error {
	switch {
	case residency == nil:
	case s.Capturing():
		residency.NoteCapture(s)
	case s.volatile && r.owner == nil, s.dev.info.Ordinal != residency.dev.info.Ordinal:
		residency.usesMu.Lock()
		defer residency.usesMu.Unlock()
		return residency.unseen.Add(s)
	}
	return nil
}

// noteLaunch follows the launch of a graph that uses the addresses, which may be another device's.
func (r *Residency) noteLaunch(launched Fence) {
	if launched.line != nil && launched.line.dev.info.Ordinal != r.dev.info.Ordinal {
		r.usesMu.Lock()
		defer r.usesMu.Unlock()
		r.unseen.AddFence(launched)
	}
}

// NoteCapture says that the graph which s is capturing, if any, uses the addresses, as when it frees a block there.
// It does nothing for a nil residency.
func (r *Residency) NoteCapture(s *Stream) { s.capture().noteResidency(r) }

// noteResidency has each launch of the graph check a residency. Both may be nil.
func (g *Graph) noteResidency(r *Residency) {
	if g == nil || r == nil {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if !slices.Contains(g.residencies, r) {
		g.residencies = append(g.residencies, r)
	}
}
