package mr

// How a buffer's block gets back to its resource. The resource sees one ordinary Deallocate, on a stream that follows
// every use. While an open graph uses the block, that call waits for the graph to be closed, unless the
// resource is a private pool.

import "errors"

// freeOn is a free by the user, on s.
func (a *allocation) freeOn(s *Stream) error {
	if s != a.home && a.check() == nil {
		if err := a.dev.Accepts(a.source.kind(), s); err != nil {
			return err
		}
	}
	return a.free(s, nil)
}

// end is a free by the block's owner.
func (a *allocation) end(owners *Stream) error {
	return a.free(endOrder(a.dev, a.source.kind(), a.home, owners))
}

// free frees the block on s, behind its uses and the work on another stream. If that fails, the buffer is live again.
func (a *allocation) free(s, also *Stream) error {
	if a.freed.Swap(true) {
		return nil
	}
	if a.touched.Load() {
		a.awaitOperations()
	}
	if s == a.home && also == nil && a.usage.Load() == nil && !s.Capturing() {
		return a.deallocate(s)
	}
	return a.freeAfterUses(s, also)
}

func (a *allocation) freeAfterUses(s, also *Stream) error {
	uses, capture := a.copyOfUses(), s.capture()
	inOwnCapture := capture != nil && capture == a.bornIn()
	for _, other := range []*Stream{a.home, also} {
		if other == s || inOwnCapture && other == a.home {
			continue
		}
		if err := uses.addHome(other); err != nil {
			return a.revive(err)
		}
	}
	beyond, err := uses.Beyond(s)
	switch {
	case err != nil:
		return a.revive(err)
	case beyond == Fence{} && capture == nil:
		return a.deallocate(s)
	case beyond == Fence{} && inOwnCapture:
		return a.freeInOwnCapture(s)
	}
	return a.deallocateAfter(s, beyond)
}

// awaitOperations waits for the copies and fills that began before the free. Later ones fail.
func (a *allocation) awaitOperations() {
	a.access.Lock()
	defer a.access.Unlock()
}

// freeInOwnCapture frees a block in the capture that made it, where the pool reuses it in the order of s. If another
// stream of the capture has used it, that must wait until s has joined the other. Making s wait would do too, but would
// take from the graph the concurrency that the second stream is there for.
func (a *allocation) freeInOwnCapture(s *Stream) error {
	u := a.usage.Load()
	deferred, err := u.born.afterBranches(s, u.branches, a.deallocate)
	switch {
	case err != nil:
		return a.revive(err)
	case deferred:
		return nil
	}
	return a.deallocate(s)
}

// deallocateAfter deallocates behind f and the work on s: at once, unless a graph or an export holds one of them.
func (a *allocation) deallocateAfter(s *Stream, f Fence) error {
	after, err := (&Uses{addr: a.addr}).streamAfter(a.dev, s, f)
	if err != nil {
		return a.revive(err)
	}
	if !a.source.properties().ServesGraphs && a.deallocateOnRelease(after) {
		return nil
	}
	return a.deallocate(after)
}

func (a *allocation) deallocateOnRelease(s *Stream) bool {
	return s != nil && s.after.OnRelease(func() error {
		(&Uses{addr: a.addr}).declare(s.after) // again, since a graph has been launched meanwhile
		return a.deallocate(s)
	})
}

// deallocate gives the block to its resource. One that cannot hold it for a graph or an export is given it afterwards.
func (a *allocation) deallocate(s *Stream) error {
	err := a.source.deallocate(a, s)
	if err == nil && a.usage.Load() == nil {
		return nil
	}
	return a.finishFree(s, err)
}

// finishFree deals with the resource's answer.
func (a *allocation) finishFree(s *Stream, err error) error {
	switch {
	case errors.Is(err, errGraphOpen) && a.deallocateOnRelease(s):
		return nil
	case errors.Is(err, errExported):
		export, _ := a.source.usesOf(a)
		after, failure := (&Uses{addr: a.addr}).streamAfter(a.dev, s, export)
		if failure == nil && a.deallocateOnRelease(after) {
			return nil
		}
		err = a.source.deallocate(a, s) // the export may have ended just now
	}
	if err != nil {
		return a.revive(err)
	}
	if u := a.usage.Load(); u != nil {
		u.leakWatch.Stop()
		markReturned := func() error { u.returned.Store(true); return nil }
		if s == nil || !s.after.OnRelease(markReturned) {
			return markReturned()
		}
	}
	return nil
}

func (a *allocation) revive(cause error) error {
	a.freed.Store(false)
	return cause
}
