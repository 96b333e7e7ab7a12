package adapt

// With BudgetOptions.CountPending a free moves its charge from live to pending, until its fence completes. Fences are
// looked at when somebody is short of room or reads the figures, and often enough otherwise to bound the backlog.

import (
	"context"
	"time"

	"github.com/gpumr/gpumr/mr"
)

const (
	// sweepEvery is the least number of frees between two routine sweeps.
	sweepEvery = 16
	// queuePoll is the pause between sweeps while callers wait and bytes are pending.
	queuePoll = 250 * time.Microsecond
)

type pendingCharge struct {
	budget *Budget
	bytes  int
}

// refundAfter is refund for a block that work before f may still use.
func (b *Budget) refundAfter(stream mr.StreamID, f mr.Fence, bytes int) {
	t := b.tree
	t.fences.Lock()
	t.mu.Lock()
	bytes = b.dropLive(bytes, true)
	b.addPending(bytes)
	t.watchPending(b)
	t.mu.Unlock()
	t.unsettled.add(stream, f, pendingCharge{b, bytes})
	t.sweepIn--
	due := t.sweepIn < 0
	t.fences.Unlock()
	if due {
		_ = t.settle() // the free has succeeded, and the bytes stay pending
	}
}

func (b *Budget) addPending(bytes int) {
	for a := b; a != nil; a = a.parent {
		a.pending += bytes
	}
}

// settle refunds the pending charges whose work is done.
func (t *budgetTree) settle() error {
	t.fences.Lock()
	defer t.fences.Unlock()
	err := t.unsettled.sweep(func(c pendingCharge) {
		t.mu.Lock()
		defer t.mu.Unlock()
		c.budget.addPending(-c.bytes)
		if c.budget.hold(-c.bytes) {
			t.serve()
		}
	})
	t.sweepIn = max(sweepEvery, len(t.unsettled.lines))
	return err
}

// watchPending keeps a timer going while callers wait and bytes are pending: no call marks the end of queued work.
// The caller holds mu, and b is any budget of the tree.
func (t *budgetTree) watchPending(b *Budget) {
	root := b
	for root.parent != nil {
		root = root.parent
	}
	if t.polling || len(t.queue) == 0 || root.pending == 0 {
		return
	}
	t.polling = true
	time.AfterFunc(queuePoll, func() {
		_ = t.settle() // the next tick asks again
		t.mu.Lock()
		defer t.mu.Unlock()
		t.polling = false
		t.watchPending(root)
	})
}

// awaitedBytes returns the pending bytes of b and its descendants that waiting would release.
func (b *Budget) awaitedBytes() int {
	b.tree.fences.Lock()
	defer b.tree.fences.Unlock()
	total := 0
	for c := range b.tree.unsettled.waitable {
		for a := c.budget; a != nil; a = a.parent {
			if a == b {
				total += c.bytes
			}
		}
	}
	return total
}

// awaitRoom is the Wait of a refusal of bytes by full. It returns when b has room, or can gain none by waiting.
func (b *Budget) awaitRoom(ctx context.Context, full *Budget, bytes int) error {
	return pollUntil(ctx, func() (bool, error) {
		err := b.tree.settle()
		b.tree.mu.Lock()
		stillShort := b.shortOf(bytes) == full
		b.tree.mu.Unlock()
		return !stillShort || full.awaitedBytes() == 0, err
	})
}
