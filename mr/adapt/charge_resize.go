package adapt

import (
	"sync"

	"github.com/gpumr/gpumr/mr"
)

// Resize charges or refunds the difference. A tenant's new bytes come cleared.
func (c *charged[P]) Resize(r mr.Resizing[P]) error {
	listed := mr.Resizing[chargedPtr]{Size: r.Size}
	listed.Ptr, listed.Layout = chargedPtr(r.Ptr), r.Layout
	return c.budget.blocks.Resize(listed, func(kept *keptCharge, _ mr.Uses) (*keptCharge, error) {
		bytes := chargeFor(r.Size) - chargeFor(r.Layout.Size)
		if r.Change() < 0 {
			return c.shrink(r, -bytes, kept)
		}
		return kept, c.grow(r, bytes, kept)
	})
}

// grow takes over no pending charge of another block, since the pool may have no way to use that block's memory here.
func (c *charged[P]) grow(r mr.Resizing[P], bytes int, kept *keptCharge) error {
	back, until := kept.takeBack(bytes)
	charged, served := 0, false
	defer func() { // also if a callback below panics
		if served {
			return
		}
		if c.budget.refund(charged, false); back > 0 {
			kept.keep(back, until)
		}
	}()
	if !c.budget.tryCharge(bytes - back) {
		if _, err := c.budget.chargeOrRefuse(bytes-back, r.Change(), reuser{}); err != nil {
			return err
		}
	}
	charged = bytes - back
	err := r.PassTo(c.source)
	served = err == nil
	return err
}

func (c *charged[P]) shrink(r mr.Resizing[P], bytes int, kept *keptCharge) (_ *keptCharge, err error) {
	var idle mr.Fence
	var by reuser
	if bytes > 0 && c.budget.countsPending() {
		if idle, by, err = c.pendingUntil(r.Ptr, r.Layout, r.Stream); err != nil {
			return kept, err
		}
	}
	switch err = r.PassTo(c.source); {
	case err != nil:
	case idle == mr.Fence{}:
		c.budget.refund(bytes, true)
	case r.Layout.Room > 0 && idle.Held():
		if kept == nil {
			kept = &keptCharge{budget: c.budget}
		}
		kept.keep(bytes, idle)
	default:
		c.budget.refundAfter(idle, bytes, by, true)
	}
	return kept, err
}

// A keptCharge is the pending charge for the bytes that a growable block has lost while an open graph or an export
// holds them. The block takes it back as it grows into them again. With an ordinary pending charge for each shrink, a
// cache that is emptied for each request would soon use up its budget.
type keptCharge struct {
	budget *Budget

	mu      sync.Mutex // guards the fields below; taken before the tree's lock
	bytes   int
	uses    mr.Uses
	watched bool // release will be called
}

// keep makes live bytes pending until a fence is done.
func (k *keptCharge) keep(bytes int, until mr.Fence) {
	k.mu.Lock()
	k.uses.AddFence(until)
	k.move(bytes)
	watched := k.watched
	k.watched = true
	k.mu.Unlock()
	if !watched && !until.OnRelease(k.release) {
		_ = k.release()
	}
}

// takeBack makes up to so many of the bytes live again, and returns their number and fence. A nil charge has none.
func (k *keptCharge) takeBack(bytes int) (int, mr.Fence) {
	if k == nil {
		return 0, mr.Fence{}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	bytes = min(bytes, k.bytes)
	k.move(-bytes)
	until, _ := k.uses.Fence(nil) // it has no streams, whose fences might fail
	return bytes, until
}

// release turns what is kept into an ordinary pending charge. It never fails.
func (k *keptCharge) release() error {
	k.mu.Lock()
	bytes := k.bytes
	until, _ := k.uses.Fence(nil) // as in takeBack
	k.move(-bytes)
	k.watched = false
	k.mu.Unlock()
	if bytes > 0 {
		k.budget.refundAfter(until, bytes, reuser{}, false)
	}
	return nil
}

// move takes bytes from the budget's live figure to its pending one, or back if they are negative. It needs mu.
func (k *keptCharge) move(bytes int) {
	k.bytes += bytes
	k.budget.tree.mu.Lock()
	defer k.budget.tree.mu.Unlock()
	k.budget.dropLive(bytes, bytes > 0)
	k.budget.addPending(bytes)
}
