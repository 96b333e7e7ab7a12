package adapt

// A freed block may stay in use by queued work, and until that is done no other stream can have its memory without
// waiting. So where that matters, a free moves its charge from live to pending, until its fence completes: with
// BudgetOptions.CountPending, and throughout a tree that has a floor, which pending frees would otherwise eat into.
//
// In the second case the pool hands the block out again at once to the stream that freed it, which takes no more
// memory. So a budget that is short of room lets a stream take over one of its own pending charges, if that is
// large enough: the pool may not be able to put smaller blocks together.
//
// Fences are looked at when somebody is short of room, and often enough otherwise to bound the queue. Each look is one
// [mr.FenceQueue.Sweep], so it costs no more with many streams. Only reading the figures asks about them all.

import (
	"context"
	"math"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr"
)

// sweepEvery is the number of frees between two routine sweeps.
const sweepEvery = 16

type pendingCharge struct {
	budget *Budget
	reuser reuser // zero if no stream can take the charge over

	// tree.mu guards the rest.
	bytes              int              // those that have not been taken over
	among              *reusableCharges // nil if no stream can take the charge over
	position           int              // where its span starts in among
	awaitable, settled bool
}

// reusableCharges lays the charges of one reuser end to end in order of age, each as long as its bytes. The oldest that
// is large enough is then a first fit.
type reusableCharges struct {
	spans.Map[*pendingCharge]
	end int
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
	t, held := b.tree, f.Held()
	t.mu.Lock()
	b.dropLive(bytes, served)
	b.addPending(bytes)
	charge := &pendingCharge{budget: b, reuser: by, bytes: bytes}
	if by.stream != nil {
		charge.offer()
	}
	if !held {
		charge.setAwaitable(true)
	}
	t.frees++
	due := t.frees%sweepEvery == 0
	t.watchPending()
	t.mu.Unlock()
	t.pending.Add(f, charge)
	if held && !f.OnRelease(charge.released) {
		_ = charge.released()
	}
	if due {
		_ = t.settle() // the free has succeeded, and the bytes stay pending
	}
}

// released notes that no graph or export holds the charge any more. It never fails.
func (c *pendingCharge) released() error {
	c.budget.tree.mu.Lock()
	defer c.budget.tree.mu.Unlock()
	c.setAwaitable(!c.settled)
	return nil
}

// settle refunds the pending charges whose work is done.
func (t *budgetTree) settle() error { return t.pending.Sweep(t.settleCharge) }

func (t *budgetTree) settleCharge(c *pendingCharge) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c.settled = true
	c.setAwaitable(false)
	if c.reduce(c.bytes) {
		c.budget.serve()
	}
}

// The methods from here to watchPending need tree.mu.

func (b *Budget) addPending(bytes int) {
	for a := b; a != nil; a = a.parent {
		a.pending += bytes
	}
}

func (c *pendingCharge) setAwaitable(awaitable bool) {
	if awaitable == c.awaitable {
		return
	}
	c.awaitable = awaitable
	for a := c.budget; a != nil; a = a.parent {
		if awaitable {
			a.awaitable++
		} else {
			a.awaitable--
		}
	}
}

// offer lets the charge's reuser take it over.
func (c *pendingCharge) offer() {
	b := c.budget
	if b.reusable == nil {
		b.reusable = map[reuser]*reusableCharges{}
	}
	// If the positions ever run out, the older charges only wait for their fences.
	if c.among = b.reusable[c.reuser]; c.among == nil || c.among.end > math.MaxInt-c.bytes {
		c.among = new(reusableCharges)
		b.reusable[c.reuser] = c.among
	}
	c.position, c.among.end = c.among.end, c.among.end+c.bytes
	c.among.Put(c.position, c.among.end, c)
}

// reduce refunds part of the charge, and reports whether a waiter may care.
func (c *pendingCharge) reduce(bytes int) (contested bool) {
	b := c.budget
	if c.bytes -= bytes; c.among != nil {
		c.among.Delete(c.position+c.bytes, c.position+c.bytes+bytes)
		if c.among.Empty() && b.reusable[c.reuser] == c.among {
			delete(b.reusable, c.reuser)
		}
	}
	b.addPending(-bytes)
	return b.hold(-bytes)
}

// takeOver makes room for bytes by refunding them from one pending charge of a reuser, and reports whether it could.
func (b *Budget) takeOver(by reuser, bytes int) bool {
	charges := b.reusable[by]
	if charges == nil {
		return false
	}
	oldest, found := charges.FirstFit(bytes)
	if !found {
		return false
	}
	b.hold(-bytes)
	fits := b.shortOf(bytes) == nil // unless the limit has been lowered, or a waiter comes first
	if b.hold(bytes); fits {
		oldest.Value.reduce(bytes)
	}
	return fits
}

// watchPending keeps one goroutine going while callers wait and bytes are pending: no call marks the end of queued
// work.
func (t *budgetTree) watchPending() {
	switch {
	case t.root.waiting == 0 && t.stopWatching != nil:
		t.stopWatching()
		t.stopWatching = nil
	case t.root.waiting > 0 && t.stopWatching == nil && t.root.pending > 0:
		ctx, cancel := context.WithCancel(context.Background())
		t.stopWatching = cancel
		go func() {
			for t.pending.Wait(ctx) == nil && ctx.Err() == nil {
				_ = t.settle() // the next wait asks again
			}
		}()
	}
}

// awaitRoom is the Wait of a refusal of bytes by full. It returns when b has room, or can gain none by waiting.
func (b *Budget) awaitRoom(ctx context.Context, full *Budget, bytes int) error {
	for {
		wait, err := b.tree.pending.Waiter(), b.tree.settle()
		b.tree.mu.Lock()
		helps := b.shortOf(bytes) == full && full.awaitable > 0
		b.tree.mu.Unlock()
		if err != nil || wait == nil || !helps {
			return err
		}
		if err := wait(ctx); err != nil {
			return err
		}
	}
}
