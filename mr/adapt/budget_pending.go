package adapt

// A freed block may stay in use by queued work, and until that is done no other stream can have its memory without
// waiting. So where that matters, a free moves its charge from live to pending, until its fence completes: with
// BudgetOptions.CountPending, and throughout a tree that has a floor, which pending frees would otherwise eat into.
//
// In the second case the pool hands the block out again at once to the stream that freed it, which takes no more
// memory. So a budget that is short of room lets a stream take over one of its own pending charges, if that is
// large enough: the pool may not be able to put smaller blocks together.
//
// Fences are looked at when somebody is short of room or reads the figures, and often enough otherwise to bound the
// queue.

import (
	"context"
	"slices"

	"github.com/gpumr/gpumr/mr"
)

// sweepEvery is the number of frees between two routine sweeps.
const sweepEvery = 16

type pendingCharge struct {
	budget *Budget
	reuser reuser // zero if no stream can take the charge over
	bytes  int    // those that have not been taken over; guarded by tree.mu
}

// A reuser is a stream of one pool, in or out of captures: a private pool keeps the memory of the two apart.
type reuser struct {
	pool      mr.SegmentLister // nil if the upstream shows no one pool
	stream    *mr.Stream
	capturing bool
}

// countsPending needs no lock.
func (b *Budget) countsPending() bool { return b.countPending || b.tree.floors.Load() > 0 }

// refundAfter is refund for bytes that work before f may still use.
func (b *Budget) refundAfter(f mr.Fence, bytes int, by reuser, served bool) {
	t := b.tree
	t.mu.Lock()
	b.dropLive(bytes, served)
	b.addPending(bytes)
	charge := &pendingCharge{b, by, bytes}
	if by.stream != nil {
		if b.reusable == nil {
			b.reusable = map[reuser][]*pendingCharge{}
		}
		b.reusable[by] = append(b.reusable[by], charge)
	}
	t.frees++
	due := t.frees%sweepEvery == 0
	t.watchPending()
	t.mu.Unlock()
	if t.pending.Add(f, charge); due {
		_ = t.pending.Sweep(t.settleCharge) // the free has succeeded, and the bytes stay pending
	}
}

// settle refunds the pending charges whose work is done.
func (t *budgetTree) settle() error { return t.pending.SweepAll(t.settleCharge) }

func (t *budgetTree) settleCharge(c *pendingCharge) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.reduce(c.bytes) {
		t.serve()
	}
}

// The methods from here to watchPending need tree.mu.

func (b *Budget) addPending(bytes int) {
	for a := b; a != nil; a = a.parent {
		a.pending += bytes
	}
}

// reduce refunds part of the charge, and reports whether a waiter may care.
func (c *pendingCharge) reduce(bytes int) (contested bool) {
	b := c.budget
	if c.bytes -= bytes; c.bytes == 0 && bytes > 0 && c.reuser.stream != nil {
		if b.reusable[c.reuser] = without(b.reusable[c.reuser], c); len(b.reusable[c.reuser]) == 0 {
			delete(b.reusable, c.reuser)
		}
	}
	b.addPending(-bytes)
	return b.hold(-bytes)
}

// takeOver makes room for bytes by refunding them from one pending charge of a reuser, and reports whether it could.
func (b *Budget) takeOver(by reuser, bytes int) bool {
	i := slices.IndexFunc(b.reusable[by], func(c *pendingCharge) bool { return c.bytes >= bytes })
	if i < 0 {
		return false
	}
	b.hold(-bytes)
	fits := b.shortOf(bytes) == nil // unless the limit has been lowered, or a waiter comes first
	if b.hold(bytes); fits {
		b.reusable[by][i].reduce(bytes)
	}
	return fits
}

// watchPending keeps one goroutine going while callers wait and bytes are pending: no call marks the end of queued
// work.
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
