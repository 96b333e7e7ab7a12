package adapt

import (
	"context"
	"fmt"
	"math"

	"github.com/gpumr/gpumr/mr"
)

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
	b.tree.mu.Lock()
	w, err := b.tree.enqueue(reservation)
	b.tree.mu.Unlock()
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

func (t *budgetTree) await(ctx context.Context, w *waiter) error {
	_ = t.settle() // finished frees may be all that is in the way; after an error watchPending tries again
	select {
	case err := <-w.outcome:
		return err
	case <-ctx.Done():
	}
	t.mu.Lock()
	if w.heldUpBy == nil {
		t.mu.Unlock()
		return <-w.outcome
	}
	asked := w.reservation.parent
	cause := asked.refuse(w.heldUpBy, w.reservation.limit).cause
	w.leave()
	asked.serve()
	t.mu.Unlock()
	return fmt.Errorf("waiting for room in the %s, which is %w: %w", cause.Budget.layer(), &cause, ctx.Err())
}
