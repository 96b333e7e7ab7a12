package adapt

// The waiters of a tree are served as if by one pass over them in order of arrival. A waiter that does not fit contests
// the budgets from its own up to the one that is short, and nobody who came later draws on those. So each budget is
// first come, first served, and yet a tenant that waits at its own limit holds up no other.
//
// No such pass is made. A change to a budget matters only to the first of its contenders, since the others stop there
// anyway, so only that waiter is looked at again. If it moves or leaves, the same goes for the budgets that it touches.
//
// A waiter also fails, wherever it stands, once it can never fit. So each budget knows the largest demand below it.
//
// All the methods here need tree.mu.

import (
	"math"

	"github.com/gpumr/gpumr/internal/minheap"
)

// lastTurn is the turn of a request that comes after every waiter.
const lastTurn = math.MaxInt

type waiter struct {
	reservation *Budget
	turn        int     // its number in order of arrival
	heldUpBy    *Budget // nil once it has left the queue
	outcome     chan error

	contests []*minheap.Entry[*waiter] // among the contenders of each budget from its own up to heldUpBy
	due      minheap.Entry[*waiter]    // in tree.due
	demand   minheap.Entry[demander]   // in its own budget's demands
}

// A demander is a waiter, or a child budget with waiters below it.
type demander struct {
	waiter *waiter
	child  *Budget
}

// budgetQueue is a budget's part of the queue.
type budgetQueue struct {
	contenders minheap.Heap[*waiter]   // by turn
	demands    minheap.Heap[demander]  // by the bytes that they need beyond the floors, negated
	demand     minheap.Entry[demander] // the largest of those, in the parent's demands
}

// contestedBefore reports whether a waiter with an earlier turn has first call on b's room.
func (b *Budget) contestedBefore(turn int) bool {
	first := b.contenders.Min()
	return first != nil && first.Key() < turn
}

// enqueue grants a reservation or fails it, or else returns its waiter.
func (t *budgetTree) enqueue(reservation *Budget) (*waiter, error) {
	b, bytes := reservation.parent, reservation.limit
	if closed := b.closedAncestor(); closed != nil {
		return nil, closed.errClosed()
	}
	full := b.shortOf(bytes)
	if full == nil {
		reservation.grant()
		return nil, nil
	}
	if b.tooSmallFor(bytes) != nil {
		return nil, b.refuse(full, bytes).err()
	}
	t.turns++
	w := &waiter{reservation: reservation, turn: t.turns, outcome: make(chan error, 1)}
	w.due.Value, w.demand.Value.waiter = w, w
	w.contest(full)
	b.demands.Set(&w.demand, -bytes)
	b.countWaiters(1)
	t.watchPending()
	return w, nil
}

// grant sets a reservation's bytes aside in its parent.
func (b *Budget) grant() {
	b.parent.hold(b.limit)
	b.floor = b.limit
}

// contest makes w a contender for the budgets from its own up to full, and no others. If full is nil there are none.
// A waiter that it displaces, or makes way for, is due for another look.
func (w *waiter) contest(full *Budget) {
	w.heldUpBy = full
	contested, before := 0, len(w.contests)
	for a, level, within := w.reservation.parent, 0, full != nil; within || level < before; a, level = a.parent, level+1 {
		switch {
		case !within:
			first := a.contenders.Min().Value == w
			if a.contenders.Remove(w.contests[level]); first {
				a.recheckFirst()
			}
		case level >= before:
			if !a.contestedBefore(w.turn) {
				a.recheckFirst()
			}
			w.contests = append(w.contests, &minheap.Entry[*waiter]{Value: w})
			a.contenders.Set(w.contests[level], w.turn)
		}
		if a == full {
			contested, within = level+1, false
		}
	}
	w.contests = w.contests[:contested]
}

func (b *Budget) recheckFirst() {
	if first := b.contenders.Min(); first != nil {
		b.tree.due.Set(&first.Value.due, first.Key())
	}
}

// recheckUpwards follows a change to the room in b and its ancestors.
func (b *Budget) recheckUpwards() {
	for a := b; a != nil; a = a.parent {
		a.recheckFirst()
	}
}

// leave takes w out of the queue. The caller then serves it.
func (w *waiter) leave() {
	b := w.reservation.parent
	w.contest(nil)
	b.tree.due.Remove(&w.due)
	b.demands.Remove(&w.demand)
	b.countWaiters(-1)
}

func (b *Budget) countWaiters(change int) {
	for a := b; a != nil; a = a.parent {
		a.waiting += change
		a.passDemandUp()
	}
}

func (b *Budget) passDemandUp() {
	if b.parent == nil {
		return
	}
	if largest := b.demands.Min(); largest != nil {
		b.demand.Value.child = b
		b.parent.demands.Set(&b.demand, -b.passedUp(b.standing, -largest.Key()))
	} else {
		b.parent.demands.Remove(&b.demand)
	}
}

// largestWaiter returns the waiter of b or a descendant that needs the most of b, with those bytes, or nil.
func (b *Budget) largestWaiter() (w *waiter, bytes int) {
	largest := b.demands.Min()
	if largest == nil {
		return nil, 0
	}
	found := largest.Value
	for found.waiter == nil {
		found = found.child.demands.Min().Value
	}
	return found.waiter, -largest.Key()
}

// failHopeless follows a change to b's limit or floor, or its closing. It fails the waiters that can no longer fit.
func (b *Budget) failHopeless() {
	for a := b; a != nil; a = a.parent {
		for w, bytes := a.largestWaiter(); w != nil; w, bytes = a.largestWaiter() {
			if a.closed {
				w.outcome <- a.errClosed()
			} else if bytes > max(0, a.limit-a.standing) {
				w.outcome <- w.reservation.parent.refuse(a, w.reservation.limit).err()
			} else {
				break
			}
			w.leave()
		}
		a.passDemandUp()
	}
}

// serve follows a change to the room in b and its ancestors. It looks at the waiters that are due in order of arrival,
// since each depends only on earlier ones.
func (b *Budget) serve() {
	t := b.tree
	b.recheckUpwards()
	for due := t.due.Min(); due != nil; due = t.due.Min() {
		t.due.Remove(due)
		t.looks++
		w, asked := due.Value, due.Value.reservation.parent
		if full := asked.shortInTurn(w.reservation.limit, w.turn); full != nil {
			w.contest(full)
			continue
		}
		w.leave()
		w.reservation.grant()
		asked.recheckUpwards()
		w.outcome <- nil
	}
	t.watchPending()
}
