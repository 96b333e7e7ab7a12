package adapt

// Budgets form a tree. Each holds max(floor, used) bytes of its parent, and that one rule gives all three features:
// nesting is a floor of 0, a guarantee is a lasting floor, and a reservation is a child whose floor is its limit.
// The tree has one lock, however deep a charge goes.

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/minheap"
	"github.com/gpumr/gpumr/mr"
)

// A Budget is a number of bytes that resources draw on through [Charge]. It may span resources, kinds of memory and
// devices. Each block is charged its size rounded up to [mr.DefaultAlign].
type Budget struct {
	tree         *budgetTree
	parent       *Budget
	name         string
	countPending bool
	uncleared    bool // see BudgetOptions
	reservation  bool
	blocks       mr.BlockTable[chargedPtr, *keptCharge] // those charged to it, and not to a descendant

	// tree.mu guards the rest.
	closed       bool
	limit, floor int
	used         int // its own blocks, and what its children hold
	standing     int // the part of used that no free gives back: the floors below it, bar reservations
	reusable     map[reuser]*reusableCharges
	budgetQueue

	// These take in the descendants.
	live, pending, peak        int
	refused, refusals, waiting int
	awaitable                  int // the pending charges that no graph or export holds
}

type budgetTree struct {
	root    *Budget
	floors  atomic.Int64                  // how many children, bar reservations, have a floor; written under mu
	pending mr.FenceQueue[*pendingCharge] // its lock is taken before mu

	mu           sync.Mutex            // guards the budgets, and the fields below
	turns        int                   // counts the waiters that have arrived
	due          minheap.Heap[*waiter] // those that a change may have moved, by turn; empty while mu is free
	looks        int                   // counts the waiters taken from due, which is the work that the queue has cost
	frees        int                   // counts the charges that have become pending
	stopWatching context.CancelFunc    // nil unless a goroutine looks at the fences for the queue
}

// BudgetOptions are the options of [NewBudget].
type BudgetOptions struct {
	// Name appears in errors.
	Name string
	// Parent is charged for all that this budget is. The limits of its children may add up to more than its own.
	// A budget with a parent is a tenant: its blocks come cleared, as from [Zero], so that it sees no other's bytes.
	Parent *Budget
	// Floor is set aside in the parent, so that no sibling can take it. Above it the budget borrows, up to its limit.
	// While any budget of a tree has a floor, freed bytes stay charged throughout the tree as with CountPending, except
	// that the stream which freed them may use them again at once.
	Floor int
	// CountPending keeps freed bytes charged until the work queued before the free is done, at the price of an event
	// for each free. Children inherit it.
	CountPending bool
	// Uncleared spares the budget and its reservations the clearing of their blocks. Other children do not inherit it.
	Uncleared bool
}

// NewBudget returns a budget of limit bytes. It is refused, without waiting, if the parent has no room for the floor.
// A budget with a floor must be closed.
func NewBudget(limit int, opts BudgetOptions) (*Budget, error) {
	if err := checkBytes("limit", limit); err != nil {
		return nil, err
	}
	b := &Budget{
		parent: opts.Parent, name: opts.Name, limit: limit,
		countPending: opts.CountPending, uncleared: opts.Uncleared,
	}
	if b.parent == nil {
		b.tree = &budgetTree{root: b}
	} else {
		b.tree, b.countPending = b.parent.tree, b.countPending || b.parent.countPending
	}
	if err := b.SetFloor(opts.Floor); err != nil {
		return nil, err
	}
	return b, nil
}

func checkBytes(what string, bytes int) error {
	if bytes < 0 {
		return fmt.Errorf("%w: the %s, %d, is negative", mr.ErrInvalidLayout, what, bytes)
	}
	return nil
}

// Name returns the name that the budget was given. A reservation has its parent's.
func (b *Budget) Name() string { return b.name }

// layer names the budget in errors.
func (b *Budget) layer() string {
	switch {
	case b.name == "" && !b.reservation:
		return "limit"
	case b.name == "":
		return "reservation"
	case b.reservation:
		return fmt.Sprintf("reservation of %q", b.name)
	}
	return fmt.Sprintf("budget %q", b.name)
}

// SetLimit changes the limit. Lowering it takes nothing away, reservations included: new requests are refused until
// use has fallen, and waiters that can no longer fit fail.
func (b *Budget) SetLimit(bytes int) error {
	if err := checkBytes("limit", bytes); err != nil {
		return err
	}
	b.tree.mu.Lock()
	defer b.tree.mu.Unlock()
	b.limit = bytes
	b.review()
	return nil
}

// SetFloor changes the floor, which may not pass the limit. Raising it is refused if the parent has no room now.
func (b *Budget) SetFloor(bytes int) error {
	if err := checkBytes("floor", bytes); err != nil {
		return err
	}
	b.tree.mu.Lock()
	defer b.tree.mu.Unlock()
	if bytes > b.limit {
		return fmt.Errorf("%w: the floor, %d, is above the limit, %d", mr.ErrInvalidLayout, bytes, b.limit)
	}
	if closed := b.closedAncestor(); closed != nil {
		return closed.errClosed()
	}
	more := max(bytes, b.used) - max(b.floor, b.used)
	if full := b.parent.shortOf(more); full != nil {
		return b.parent.refuse(full, more).err()
	}
	b.moveFloor(bytes)
	b.review()
	return nil
}

// The methods from here to Close need tree.mu.

func (b *Budget) moveFloor(floor int) {
	b.parent.hold(max(floor, b.used) - max(b.floor, b.used))
	if !b.reservation && b.parent != nil {
		b.tree.floors.Add(int64(min(floor, 1) - min(b.floor, 1)))
		change := max(floor, b.standing) - max(b.floor, b.standing)
		for a := b.parent; a != nil; a = a.parent {
			a.standing, change = a.standing+change, a.passedUp(a.standing, change)
			if a.reservation {
				break
			}
		}
	}
	b.floor = floor
}

// review brings the queue up to date with a change to b's limit or floor, or its closing.
func (b *Budget) review() {
	if b.tree.root.waiting > 0 {
		b.failHopeless()
		b.serve()
	}
}

// passedUp returns the change in what b holds of its parent when its use changes from the given figure.
func (b *Budget) passedUp(from, change int) int {
	return max(from+change, b.floor) - max(from, b.floor)
}

// hold changes b's use, and reports whether a waiter may care.
func (b *Budget) hold(change int) (contested bool) {
	for a := b; a != nil && change != 0; a = a.parent {
		a.used, change = a.used+change, a.passedUp(a.used, change)
		contested = contested || a.contestedBefore(lastTurn)
	}
	return contested
}

// shortOf returns the first budget from b upwards that cannot give bytes now, or nil.
func (b *Budget) shortOf(bytes int) *Budget { return b.shortInTurn(bytes, lastTurn) }

// shortInTurn is shortOf for a waiter, which only earlier ones hold up.
func (b *Budget) shortInTurn(bytes, turn int) *Budget {
	for a := b; a != nil && bytes > 0; a = a.parent {
		if bytes > a.limit-a.used || a.contestedBefore(turn) {
			return a
		}
		bytes = a.passedUp(a.used, bytes)
	}
	return nil
}

// tooSmallFor returns the first budget from b upwards that could not give bytes even if all were freed, or nil.
func (b *Budget) tooSmallFor(bytes int) *Budget {
	for a := b; a != nil && bytes > 0; a = a.parent {
		if bytes > a.limit-a.standing {
			return a
		}
		bytes = a.passedUp(a.standing, bytes)
	}
	return nil
}

func (b *Budget) closedAncestor() *Budget {
	for b != nil && !b.closed {
		b = b.parent
	}
	return b
}

func (b *Budget) errClosed() error { return fmt.Errorf("the %s is %w", b.layer(), mr.ErrClosed) }

// Close gives the floor back, and fails the waiters and later requests of the budget and its descendants. Blocks that
// are still live are reported; they stay charged, and can be freed. It is repeatable and never waits.
func (b *Budget) Close() error {
	b.tree.mu.Lock()
	wasClosed, live := b.closed, b.live
	b.closed = true
	b.moveFloor(0)
	b.review()
	b.tree.mu.Unlock()
	if wasClosed {
		return nil
	}
	return mr.Stats{Live: mr.Gauge{Current: live}}.CheckClose(b.layer())
}
