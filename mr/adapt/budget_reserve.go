package adapt

// A tree of budgets has one queue. A waiter that does not fit contests the budgets from its own up to the one that is
// short, and nobody who comes later draws on those. So each budget is first come, first served, and yet a tenant that
// waits at its own limit holds up no other.

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/gpumr/gpumr/mr"
)

type waiter struct {
	reservation *Budget
	heldUpBy    *Budget
	outcome     chan error // takes one value, when the waiter leaves the queue
}

// Reserve sets aside room for blocks of the given sizes, all at once, and returns it as a child budget for the caller
// to close. Requests that each reserve their whole need cannot deadlock half served.
//
// It waits, first come first served, for others to free. If ctx ends meanwhile, the error matches the context's, and
// wraps a [BudgetError] that says which budget was short. What could never fit is refused at once.
func (b *Budget) Reserve(ctx context.Context, sizes ...int) (*Budget, error) {
	total, err := totalCharge(sizes)
	if err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	reservation := &Budget{
		tree: b.tree, parent: b, name: b.name, limit: total,
		countPending: b.countPending, uncleared: b.uncleared, reservation: true,
	}
	w, err := b.tree.enqueue(reservation)
	if w != nil {
		err = b.tree.await(ctx, w)
	}
	if err != nil {
		return nil, err
	}
	return reservation, nil
}

func totalCharge(sizes []int) (int, error) {
	total := 0
	for _, size := range sizes {
		if err := (mr.Layout{Size: size}).Check(); err != nil {
			return 0, err
		}
		if chargeFor(size) > math.MaxInt-total {
			return 0, fmt.Errorf("%w: the sum of the sizes overflows", mr.ErrInvalidLayout)
		}
		total += chargeFor(size)
	}
	return total, nil
}

// enqueue returns a waiter unless the matter is decided at once.
func (t *budgetTree) enqueue(reservation *Budget) (*waiter, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	full, err := t.decide(reservation)
	if full == nil {
		return nil, err
	}
	w := &waiter{reservation: reservation, heldUpBy: full, outcome: make(chan error, 1)}
	t.queue = append(t.queue, w)
	w.count(1)
	t.watchPending()
	return w, nil
}

func (w *waiter) count(change int) {
	for a := w.reservation.parent; a != nil; a = a.parent {
		a.waiting += change
	}
}

func (t *budgetTree) await(ctx context.Context, w *waiter) error {
	_ = t.settle() // finished frees may be all that is in the way; after an error watchPending tries again
	select {
	case err := <-w.outcome:
		return err
	case <-ctx.Done():
	}
	t.mu.Lock()
	i := slices.Index(t.queue, w)
	if i < 0 {
		t.mu.Unlock()
		return <-w.outcome
	}
	t.queue = slices.Delete(t.queue, i, i+1)
	w.count(-1)
	cause := w.reservation.parent.refuse(w.heldUpBy, w.reservation.limit).cause
	t.serve()
	t.mu.Unlock()
	return fmt.Errorf("waiting for room in the %s, which is %w: %w", cause.Budget.layer(), &cause, ctx.Err())
}

// decide grants a reservation or fails it, or else contests the budgets that it needs and returns the budget that it
// waits for. The caller holds mu.
func (t *budgetTree) decide(reservation *Budget) (heldUpBy *Budget, err error) {
	b, bytes := reservation.parent, reservation.limit
	if closed := b.closedAncestor(); closed != nil {
		return nil, closed.errClosed()
	}
	full := b.shortOf(bytes)
	if full == nil {
		b.hold(bytes)
		reservation.floor = bytes
		return nil, nil
	}
	if b.tooSmallFor(bytes) != nil {
		return nil, b.refuse(full, bytes).err()
	}
	for a := b; a != full.parent; a = a.parent {
		a.contested = t.round
	}
	return full, nil
}

// serve goes through the queue afresh. The caller holds mu.
func (t *budgetTree) serve() {
	t.round++
	t.queue = slices.DeleteFunc(t.queue, func(w *waiter) bool {
		var err error
		if w.heldUpBy, err = t.decide(w.reservation); w.heldUpBy == nil {
			w.count(-1)
			w.outcome <- err
		}
		return w.heldUpBy == nil
	})
	t.watchPending()
}
