package adapt

// This file is what a budget tells its callers: its figures, and why it refused.

import (
	"cmp"
	"math"

	"github.com/gpumr/gpumr/mr"
)

// BudgetStats is a consistent copy of a budget's figures, which take in its descendants. Sizes are in bytes.
type BudgetStats struct {
	Limit, Floor int
	Used         int // what counts against the limit: Live, Pending, and the unused part of reservations and floors
	Live         int // in blocks that callers hold
	Peak         int // the most that Live has been
	Pending      int // freed behind unfinished work; see [BudgetOptions]
	Refused      int // in the requests that were refused, or gave up waiting
	Refusals     int // the number of those
	Waiting      int // callers in [Budget.Reserve]
}

// Stats returns the budget's figures. It asks the driver about every stream that has pending frees.
func (b *Budget) Stats() BudgetStats {
	_ = b.tree.pending.SweepAll(b.tree.settleCharge) // the bytes stay pending
	b.tree.mu.Lock()
	defer b.tree.mu.Unlock()
	return BudgetStats{
		Limit: b.limit, Floor: b.floor, Used: b.used, Live: b.live, Peak: max(b.peak, b.live), Pending: b.pending,
		Refused: b.refused, Refusals: b.refusals, Waiting: b.waiting,
	}
}

// A BudgetError is the cause within a budget's [mr.OutOfMemoryError]. A refusal without one came from further down:
// the pool or the device is full.
type BudgetError struct {
	// Budget is the one that lacked room: the one that was asked, or an ancestor.
	Budget *Budget
	// TooLarge says that the request would not fit even if everything were freed.
	TooLarge bool
}

// Error says which of the two it is.
func (e *BudgetError) Error() string {
	if e.TooLarge {
		return "over budget, and would be even if everything were freed"
	}
	return "over budget"
}

// A shortfall is a refusal as seen under the lock, to be worded outside it.
type shortfall struct {
	cause   BudgetError
	figures mr.OutOfMemoryError
}

// refuse counts a request to b for which full had no room. The caller holds tree.mu.
func (b *Budget) refuse(full *Budget, bytes int) shortfall {
	for a := b; a != nil; a = a.parent {
		a.refused += min(bytes, math.MaxInt-a.refused)
		a.refusals++
	}
	tooSmall := b.tooSmallFor(bytes)
	full = cmp.Or(tooSmall, full)
	return shortfall{
		cause: BudgetError{Budget: full, TooLarge: tooSmall != nil},
		figures: mr.OutOfMemoryError{
			Requested: bytes, Limit: full.limit, Free: max(0, full.limit-full.used),
			Live: full.live, Pending: full.pending,
		},
	}
}

func (s shortfall) err() *mr.OutOfMemoryError {
	s.figures.Layer, s.figures.Err = s.cause.Budget.layer(), &s.cause
	return &s.figures
}
