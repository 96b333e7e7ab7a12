package adapt

import (
	"context"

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

// Charge charges a budget for the blocks held through it, and refunds when the upstream's free returns. A block must
// be freed through the budget that it was charged to.
//
// A request that does not fit, or would overtake a caller of [Budget.Reserve], is refused at once, without reaching
// the upstream. The error is an [mr.OutOfMemoryError] that wraps a [BudgetError].
func Charge[P mr.Pointer](r mr.MemoryResource[P], b *Budget) mr.MemoryResource[P] {
	switch {
	case r == nil:
		return unusable[P]{errNoUpstream}
	case !b.valid():
		return unusable[P]{errNoBudget}
	}
	return &charged[P]{decorator[P]{r}, b}
}

type charged[P mr.Pointer] struct {
	decorator[P]
	budget *Budget
}

func chargeFor(size int) int { return units.RoundUp(size, mr.DefaultAlign) }

// Allocate and Deallocate spell out the case of a plain budget, where a call would cost as much as the work.
func (c *charged[P]) Allocate(l mr.Layout, s *mr.Stream) (p P, err error) {
	if err := l.Check(); err != nil || l.Size == 0 {
		return 0, err
	}
	b, bytes := c.budget, chargeFor(l.Size)
	mu := &b.tree.mu
	if mu.Lock(); b.plain && bytes <= b.limit-b.used {
		b.live, b.used = b.live+bytes, b.used+bytes
		mu.Unlock()
	} else if err := b.chargeAndUnlock(bytes, l.Size); err != nil {
		return 0, err
	}
	served := false
	defer b.cancelUnless(&served, bytes) // also if a callback below panics
	p, err = c.upstream.Allocate(l, s)
	served = err == nil
	return p, err
}

func (b *Budget) cancelUnless(served *bool, bytes int) {
	if !*served {
		b.cancel(bytes)
	}
}

// cancel takes back the charge for a request that the upstream did not serve.
func (b *Budget) cancel(bytes int) {
	b.tree.mu.Lock()
	defer b.tree.mu.Unlock()
	b.refund(bytes, false)
}

func (c *charged[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	b, bytes := c.budget, chargeFor(l.Size)
	if b.countPending && s != nil && bytes > 0 {
		return c.deallocatePending(p, l, s)
	}
	if err := c.upstream.Deallocate(p, l, s); err != nil {
		return err
	}
	mu := &b.tree.mu
	if mu.Lock(); b.plain && bytes <= b.live {
		b.peak, b.live, b.used = max(b.peak, b.live), b.live-bytes, b.used-bytes
	} else {
		b.refund(bytes, true)
	}
	mu.Unlock()
	return nil
}

func (c *charged[P]) deallocatePending(p P, l mr.Layout, s *mr.Stream) error {
	f, err := s.Fence()
	if err != nil {
		return err
	}
	if err := c.upstream.Deallocate(p, l, s); err != nil {
		return err
	}
	c.budget.refundAfter(s.ID(), f, chargeFor(l.Size))
	return nil
}

// chargeAndUnlock is called with tree.mu held.
func (b *Budget) chargeAndUnlock(bytes, requested int) error {
	if b.closedAncestor() != nil || b.shortOf(bytes) != nil {
		b.tree.mu.Unlock()
		return b.chargeOrRefuse(bytes, requested)
	}
	b.addLive(bytes)
	b.tree.mu.Unlock()
	return nil
}

// addLive needs tree.mu.
func (b *Budget) addLive(bytes int) {
	more := bytes
	for a := b; a != nil; a = a.parent {
		a.live += bytes
		a.used, more = a.used+more, a.passedUp(a.used, more)
	}
}

// chargeOrRefuse is the second try, after finished frees have been collected.
func (b *Budget) chargeOrRefuse(bytes, requested int) error {
	_ = b.tree.settle() // a wait reports the error
	b.tree.mu.Lock()
	closed, full := b.closedAncestor(), b.shortOf(bytes)
	var short shortfall
	var pendingIsTheCause bool
	switch {
	case closed != nil:
	case full == nil:
		b.addLive(bytes)
	default:
		short, pendingIsTheCause = b.refuse(full, bytes), b.fitsWithoutPending(full, bytes)
	}
	b.tree.mu.Unlock()
	if closed != nil {
		return closed.errClosed()
	}
	if full == nil {
		return nil
	}
	refusal := short.err()
	refusal.Requested = requested
	// If what was pending has been collected since, the wait returns at once.
	if pendingIsTheCause && (full.awaitedBytes() > 0 || full.Stats().Pending == 0) {
		refusal.Wait = func(ctx context.Context) error { return b.awaitRoom(ctx, full, bytes) }
	}
	return refusal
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

// refund needs tree.mu.
func (b *Budget) refund(bytes int, served bool) {
	if b.hold(-b.dropLive(bytes, served)) {
		b.tree.serve()
	}
}

// dropLive takes a block out of the live figures, and returns its bytes: fewer, if it was never charged here.
// Peaks are noted now and not at the charge, so that a request which the upstream refuses leaves no mark.
func (b *Budget) dropLive(bytes int, served bool) int {
	bytes = min(bytes, b.live)
	for a := b; a != nil; a = a.parent {
		if served {
			a.peak = max(a.peak, a.live)
		}
		a.live -= bytes
	}
	return bytes
}
