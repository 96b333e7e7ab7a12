package adapt

// A freed block may stay in use by queued work, and until that is done no other stream can have its memory without
// waiting. So where that matters, a free moves its charge from live to pending, until its fence completes: with
// BudgetOptions.CountPending, and throughout a tree that has a floor, which pending frees would otherwise eat into.
//
// In the second case the pool hands the block out again at once to the stream that freed it, which takes no more
// memory. So a budget that is short of room lets a stream take over its own pending charges.
//
// Fences are looked at when somebody is short of room or reads the figures, and often enough otherwise to bound the
// queue.

import (
	"context"

	"github.com/gpumr/gpumr/mr"
)

// sweepEvery is the number of frees between two routine sweeps.
const sweepEvery = 16

type pendingCharge struct {
	budget *Budget
	bytes  int
	reuser reuser // zero if no stream can take the charge over
}

// A reuser is a stream and, while it is being captured, its graph.
type reuser struct {
	stream *mr.Stream
	graph  mr.Fence
}

// reusable sums the pending charges of one reuser in a budget.
type reusable struct {
	queued int // in the queue
	taken  int // those of them that have been taken over, and so are no longer charged
}

func reuserOf(s *mr.Stream) reuser {
	r := reuser{stream: s}
	if s.Capturing() {
		r.graph, _ = s.ReuseFence() // which cannot fail in a capture
	}
	return r
}

// countsPending needs no lock.
func (b *Budget) countsPending() bool { return b.countPending || b.tree.floors.Load() > 0 }

// refundAfter is refund for bytes that work before f may still use.
func (b *Budget) refundAfter(f mr.Fence, bytes int, by reuser, served bool) {
	t := b.tree
	t.mu.Lock()
	b.dropLive(bytes, served)
	b.addPending(bytes)
	b.changeReusable(by, bytes, 0)
	t.frees++
	due := t.frees%sweepEvery == 0
	t.watchPending()
	t.mu.Unlock()
	if t.pending.Add(f, pendingCharge{b, bytes, by}); due {
		_ = t.pending.Sweep(t.settleCharge) // the free has succeeded, and the bytes stay pending
	}
}

// settle refunds the pending charges whose work is done.
func (t *budgetTree) settle() error { return t.pending.SweepAll(t.settleCharge) }

func (t *budgetTree) settleCharge(c pendingCharge) {
	t.mu.Lock()
	defer t.mu.Unlock()
	taken := min(c.bytes, c.budget.reusable[c.reuser].taken)
	c.budget.changeReusable(c.reuser, -c.bytes, -taken)
	c.budget.addPending(taken - c.bytes)
	if c.budget.hold(taken - c.bytes) {
		t.serve()
	}
}

// The methods from here to watchPending need tree.mu.

func (b *Budget) addPending(bytes int) {
	for a := b; a != nil; a = a.parent {
		a.pending += bytes
	}
}

func (b *Budget) changeReusable(by reuser, queued, taken int) {
	if by.stream == nil {
		return
	}
	if b.reusable == nil {
		b.reusable = map[reuser]reusable{}
	}
	old := b.reusable[by]
	if b.reusable[by] = (reusable{old.queued + queued, old.taken + taken}); old.queued+queued == 0 {
		delete(b.reusable, by)
	}
}

// takeOver makes room for bytes by cancelling pending charges of a reuser, and returns how much it cancelled: nothing,
// unless the bytes then fit.
func (b *Budget) takeOver(by reuser, bytes int) int {
	own := b.reusable[by]
	taken := min(bytes, own.queued-own.taken)
	if b.hold(-taken); b.shortOf(bytes) != nil {
		b.hold(taken)
		return 0
	}
	b.addPending(-taken)
	b.changeReusable(by, 0, taken)
	return taken
}

// watchPending keeps one goroutine going while callers wait and bytes are pending: no call marks the end of queued work.
func (t *budgetTree) watchPending() {
	switch {
	case len(t.queue) == 0 && t.stopWatching != nil:
		t.stopWatching()
		t.stopWatching = nil
	case len(t.queue) > 0 && t.stopWatching == nil && t.root.pending > 0:
		ctx, cancel := context.WithCancel(context.Background())
		t.stopWatching = cancel
		go func() {
			for t.pending.Wait(ctx) == nil && ctx.Err() == nil {
				_ = t.settle() // the next wait asks again
			}
		}()
	}
}

// canAwaitPending reports whether waiting would release some pending bytes of b or its descendants.
func (b *Budget) canAwaitPending() bool {
	for c, f := range b.tree.pending.All() {
		for a := c.budget; a != nil; a = a.parent {
			if a == b && !f.Held() {
				return true
			}
		}
	}
	return false
}

// awaitRoom is the Wait of a refusal of bytes by full. It returns when b has room, or can gain none by waiting.
func (b *Budget) awaitRoom(ctx context.Context, full *Budget, bytes int) error {
	for {
		wait, err := b.tree.pending.Waiter(), b.tree.settle()
		b.tree.mu.Lock()
		stillShort := b.shortOf(bytes) == full
		b.tree.mu.Unlock()
		if err != nil || wait == nil || !stillShort || !full.canAwaitPending() {
			return err
		}
		if err := wait(ctx); err != nil {
			return err
		}
	}
}
