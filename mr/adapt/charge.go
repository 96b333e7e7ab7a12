package adapt

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
)

// Limit refuses requests that would take the blocks held through it past bytes, counting each size rounded up to
// [mr.DefaultAlign]. Above a pool it caps what is in use; below one, what is reserved.
// It is [Charge] with a budget of its own; make the budget yourself to read, resize or share it.
func Limit[P mr.Pointer](r mr.MemoryResource[P], bytes int) mr.MemoryResource[P] {
	b, err := NewBudget(bytes, BudgetOptions{})
	if err != nil {
		return unusable[P]{err}
	}
	return Charge(r, b)
}

// Charge charges a budget for the blocks held through it, and refunds when the upstream's free returns. The free of
// a block that was not charged to this budget is refused. If the budget is a tenant, its blocks come cleared.
//
// A request that does not fit, or would overtake a caller of [Budget.Reserve], is refused at once, without reaching
// the upstream. The error is an [mr.OutOfMemoryError] that wraps a [BudgetError].
func Charge[P mr.Pointer](r mr.MemoryResource[P], b *Budget) mr.MemoryResource[P] {
	switch {
	case r == nil:
		return unusable[P]{errNoUpstream}
	case b == nil:
		return unusable[P]{errors.New("the budget is nil")}
	}
	c := &charged[P]{decorator: decorator[P]{r}, source: r, budget: b}
	if b.parent != nil && !b.uncleared {
		c.source = Zero(r)
	}
	c.below = mr.PropertiesOf(c.source)
	return c
}

type charged[P mr.Pointer] struct {
	decorator[P]
	source mr.MemoryResource[P] // the upstream, with clearing on top for a tenant
	budget *Budget
	below  mr.Properties
}

// A chargedPtr is an address of any kind, since one budget may span several.
type chargedPtr uintptr

func (chargedPtr) Kind() mr.Kind { return mr.DeviceMemory }

func (c *charged[P]) Properties() mr.Properties { return c.below }

func chargeFor(size int) int { return units.RoundUp(size, mr.DefaultAlign) }

func (c *charged[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := l.Check(); err != nil || l.Empty() {
		return 0, err
	}
	b, bytes, takenOver := c.budget, chargeFor(l.Size), false
	if !b.tryCharge(bytes) {
		var err error
		if takenOver, err = b.chargeOrRefuse(bytes, l.Size, c.reuser(l, s)); err != nil {
			return 0, err
		}
	}
	served := false
	defer func() { // also if a callback below panics
		if !served {
			c.cancel(bytes, takenOver, l, s)
		}
	}()
	ticket := ticketIf(c.below.Owned(), c.upstream)
	p, err := c.source.Allocate(l, s)
	if err != nil {
		return 0, err
	}
	b.blocks.Add(chargedPtr(p), l, nil)
	if err := ticket.Claim(c, p, l, s); err != nil {
		_ = b.blocks.Free(chargedPtr(p), l, nil)
		return 0, err
	}
	served = true
	return p, nil
}

// reuser returns who may take over the pending charges of frees on s, or the zero value if nobody may.
// A growable block has memory of its own, which no other block can reuse at once.
func (c *charged[P]) reuser(l mr.Layout, s *mr.Stream) reuser {
	if l.Room > 0 || c.budget.countPending || !c.below.ReusesInStreamOrder {
		return reuser{}
	}
	pool, found := mr.As[mr.SegmentLister](c.upstream)
	if found && reflect.TypeOf(pool).Kind() != reflect.Pointer { // a value may be unfit for a map's key
		pool = nil
	}
	return reuser{pool, s, s.Capturing()}
}

// cancel takes back the charge for a request that the upstream did not serve. If it was taken over, it is pending
// again.
func (c *charged[P]) cancel(bytes int, takenOver bool, l mr.Layout, s *mr.Stream) {
	if takenOver {
		f, _ := s.ReuseFence() // without one, the bytes are refunded early
		c.budget.refundAfter(f, bytes, c.reuser(l, s), false)
	} else {
		c.budget.refund(bytes, false)
	}
}

func (c *charged[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	var idle mr.Fence
	var by reuser
	known := false
	err := c.budget.blocks.Free(chargedPtr(p), l, func(*keptCharge, mr.Uses) (err error) {
		if known = true; c.budget.countsPending() {
			if idle, by, err = c.pendingUntil(p, l, s); err != nil {
				return err
			}
		}
		return c.upstream.Deallocate(p, l, s)
	})
	switch {
	case !known && errors.Is(err, mr.ErrInvalidPointer):
		return fmt.Errorf("%w of the %s", err, c.budget.layer())
	case !known || err != nil:
	case idle != mr.Fence{}:
		c.budget.refundAfter(idle, chargeFor(l.Size), by, true)
	default:
		c.budget.refund(chargeFor(l.Size), true)
	}
	return err
}

// pendingUntil returns the fence behind which a block that is freed on s is idle, and who may reuse it sooner.
func (c *charged[P]) pendingUntil(p P, l mr.Layout, s *mr.Stream) (idle mr.Fence, by reuser, err error) {
	others, err := mr.UsesOf(c.upstream, p)
	if err != nil {
		return idle, by, err
	}
	if others == (mr.Fence{}) && !s.Closed() {
		by = c.reuser(l, s)
	}
	idle, err = fenceBehind(s, others)
	return idle, by, err
}

// IsEqual holds for any adaptor that charges the same budget over an equal upstream.
func (c *charged[P]) IsEqual(other mr.MemoryResource[P]) bool {
	twin, ok := other.(*charged[P])
	return ok && twin.budget == c.budget && mr.Equal(c.upstream, twin.upstream)
}

// tryCharge charges the budget if it is open and has room.
func (b *Budget) tryCharge(bytes int) bool {
	b.tree.mu.Lock()
	defer b.tree.mu.Unlock()
	fits := b.closedAncestor() == nil && b.shortOf(bytes) == nil
	if fits {
		b.addLive(bytes)
	}
	return fits
}

// addLive needs tree.mu.
func (b *Budget) addLive(bytes int) {
	more := bytes
	for a := b; a != nil; a = a.parent {
		a.live += bytes
		a.used, more = a.used+more, a.passedUp(a.used, more)
	}
}

// chargeOrRefuse is the second try, after finished frees have been collected. It reports whether the request has
// taken over a pending charge.
func (b *Budget) chargeOrRefuse(bytes, requested int, by reuser) (takenOver bool, err error) {
	_ = b.tree.settle() // a wait reports the error
	b.tree.mu.Lock()
	if closed := b.closedAncestor(); closed != nil {
		b.tree.mu.Unlock()
		return false, closed.errClosed()
	}
	full := b.shortOf(bytes)
	if takenOver = full != nil && b.takeOver(by, bytes); full == nil || takenOver {
		b.addLive(bytes)
		b.tree.mu.Unlock()
		return takenOver, nil
	}
	short, waitingHelps := b.refuse(full, bytes), b.fitsWithoutPending(full, bytes) && full.awaitable > 0
	b.tree.mu.Unlock()

	refusal := short.err()
	refusal.Requested = requested
	if waitingHelps {
		refusal.Wait = func(ctx context.Context) error { return b.awaitRoom(ctx, full, bytes) }
	}
	return false, refusal
}

// fitsWithoutPending reports whether full, b or an ancestor, is short of room only by what is pending.
func (b *Budget) fitsWithoutPending(full *Budget, bytes int) bool {
	if b.tooSmallFor(bytes) != nil {
		return false
	}
	for a := b; a != full; a = a.parent {
		bytes = a.passedUp(a.used, bytes)
	}
	return full.pending > 0 && bytes <= full.limit-full.used+full.pending
}

func (b *Budget) refund(bytes int, served bool) {
	b.tree.mu.Lock()
	defer b.tree.mu.Unlock()
	if b.dropLive(bytes, served); b.hold(-bytes) {
		b.serve()
	}
}

// dropLive takes bytes out of the live figures. Peaks are noted now and not at the charge, so that a request which the
// upstream refuses leaves no mark. It needs tree.mu.
func (b *Budget) dropLive(bytes int, served bool) {
	for a := b; a != nil; a = a.parent {
		if served {
			a.peak = max(a.peak, a.live)
		}
		a.live -= bytes
	}
}
