package adapt

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
)

// These tests drive the queue without goroutines, so that they can see each waiter and count the queue's work.

// join is Reserve without the wait. The waiter is nil if the matter is decided at once.
func join(b *Budget, bytes int) (reservation *Budget, w *waiter, err error) {
	reservation = &Budget{tree: b.tree, parent: b, limit: bytes, reservation: true}
	w, err = b.tree.enqueue(reservation)
	return reservation, w, err
}

func giveUp(w *waiter) {
	w.leave()
	w.reservation.parent.serve()
}

// A scanner is the queue as the manual describes it: one pass over all waiters after each change. It works on a tree of
// its own, in which nobody waits.
type scanner struct {
	queue     []*Budget // reservations
	contested map[*Budget]bool
	outcomes  map[*Budget]any // of each reservation: the budget that holds it up, or a word for how it ended
}

func (s *scanner) shortOf(b *Budget, bytes int) *Budget {
	for a := b; a != nil && bytes > 0; a = a.parent {
		if bytes > a.limit-a.used || s.contested[a] {
			return a
		}
		bytes = a.passedUp(a.used, bytes)
	}
	return nil
}

func (s *scanner) pass() {
	clear(s.contested)
	s.queue = slices.DeleteFunc(s.queue, func(r *Budget) bool {
		switch full := s.shortOf(r.parent, r.limit); {
		case r.parent.closedAncestor() != nil:
			s.outcomes[r] = "closed"
		case full == nil:
			r.grant()
			s.outcomes[r] = "granted"
		case r.parent.tooSmallFor(r.limit) != nil:
			s.outcomes[r] = "too large"
		default:
			for a := r.parent; a != full.parent; a = a.parent {
				s.contested[a] = true
			}
			s.outcomes[r] = full
			return false
		}
		return true
	})
}

func outcomeOf(err error) string {
	switch {
	case err == nil:
		return "granted"
	case errors.Is(err, mr.ErrClosed):
		return "closed"
	}
	return "too large"
}

func TestTheQueueServesAsAPassOverAllWaitersWould(t *testing.T) {
	for seed := range uint64(1000) {
		random := rand.New(rand.NewPCG(seed, 0))
		model := scanner{contested: map[*Budget]bool{}, outcomes: map[*Budget]any{}}
		twin := map[*Budget]*Budget{} // from the tree under test to the model's
		var lasting, granted []*Budget
		for i := range 8 {
			var parent *Budget
			limit := 40
			if i > 0 {
				parent, limit = lasting[random.IntN(i)], 8+random.IntN(30)
			}
			b := must.Get(NewBudget(limit, BudgetOptions{Parent: parent}))
			lasting, twin[b] = append(lasting, b), must.Get(NewBudget(limit, BudgetOptions{Parent: twin[parent]}))
		}
		var waiters []*waiter
		for step := range 300 {
			b, bytes := lasting[random.IntN(len(lasting))], 1+random.IntN(12)
			if len(granted) > 0 && random.IntN(10) == 0 {
				b = granted[random.IntN(len(granted))]
			}
			switch choice := random.IntN(200); {
			case choice < 90:
				r, w, err := join(b, bytes)
				twin[r] = &Budget{tree: twin[b].tree, parent: twin[b], limit: bytes, reservation: true}
				model.queue = append(model.queue, twin[r])
				if w == nil {
					w = &waiter{reservation: r, outcome: make(chan error, 1)}
					w.outcome <- err
				}
				waiters = append(waiters, w)
			case choice < 150 && len(granted) > 0:
				i := random.IntN(len(granted))
				require.NoError(t, errors.Join(granted[i].Close(), twin[granted[i]].Close()))
				granted = slices.Delete(granted, i, i+1)
			case choice < 170 && len(waiters) > 0:
				i := random.IntN(len(waiters))
				giveUp(waiters[i])
				model.queue = without(model.queue, twin[waiters[i].reservation])
				waiters = slices.Delete(waiters, i, i+1)
			case choice < 180:
				require.NoError(t, errors.Join(b.SetLimit(4*bytes), twin[b].SetLimit(4*bytes)))
			case choice < 199:
				if floor := random.IntN(2) * bytes; b.SetFloor(floor) == nil {
					require.NoError(t, twin[b].SetFloor(floor))
				}
			default:
				require.NoError(t, errors.Join(b.Close(), twin[b].Close()))
			}
			model.pass()
			waiters = slices.DeleteFunc(waiters, func(w *waiter) bool {
				var got any = twin[w.heldUpBy]
				if w.heldUpBy == nil {
					got = outcomeOf(<-w.outcome)
				}
				if got != model.outcomes[twin[w.reservation]] {
					t.Fatalf("seed %d, step %d: got %v, want %v", seed, step, got, model.outcomes[twin[w.reservation]])
				}
				if got == "granted" {
					granted = append(granted, w.reservation)
				}
				return w.heldUpBy == nil
			})
			require.Len(t, waiters, lasting[0].waiting)
		}
	}
}

func TestEachChangeLooksAtFewWaitersHoweverManyWait(t *testing.T) {
	const n, size = 3000, 1 << 20
	tenantOf := func(parent *Budget) *Budget { return must.Get(NewBudget(size, BudgetOptions{Parent: parent})) }
	for name, budgetFor := range map[string]func(root *Budget) *Budget{
		"one budget":              func(root *Budget) *Budget { return root },
		"a tenant each":           tenantOf,
		"a nested tenant of each": func(root *Budget) *Budget { return tenantOf(tenantOf(root)) },
	} {
		t.Run(name, func(t *testing.T) {
			root := must.Get(NewBudget(size, BudgetOptions{}))
			running := must.Get(root.Reserve(t.Context(), size))
			waiters := make([]*waiter, n)
			for i := range waiters {
				_, waiters[i], _ = join(budgetFor(root), size)
			}
			for i := 0; i < n; i += 2 {
				giveUp(waiters[(i+n/2)%n+1])
				require.NoError(t, root.SetLimit(size+i))
				require.NoError(t, tenantOf(root).Close())
			}
			for i := 0; i < n; i += 2 {
				require.NoError(t, running.Close())
				require.Len(t, waiters[i].outcome, 1)
				running = waiters[i].reservation
			}
			assert.Zero(t, root.Stats().Waiting)
			assert.LessOrEqual(t, root.tree.looks, 6*n, "two for each waiter and level")
		})
	}
}
