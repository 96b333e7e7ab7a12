package mr

// How a buffer's block gets back to its resource. The resource sees one ordinary Deallocate, on a stream that follows
// every use. While an open graph uses the block, that call waits for the graph to be closed, unless the resource is a
// private pool.

import "errors"

// freeOn is a free by the user, on s.
func (a *allocation) freeOn(s *Stream) error {
	if err := a.dev.Accepts(a.source.kind(), s); err != nil && a.check() == nil {
		return err
	}
	return a.free(s, nil)
}

// end is a free by the block's owner.
func (a *allocation) end(owners *Stream) error {
	return a.free(endOrder(a.dev, a.source.kind(), a.home, owners))
}

// free frees the block on s, behind its uses and the work on another stream. If that fails, the buffer is live again.
func (a *allocation) free(s, also *Stream) (err error) {
	if a.freed.Swap(true) {
		return nil
	}
	if a.touched.Load() {
		if a.awaitOperations(); a.leaveFreeToResizing(s, also) {
			return nil
		}
	}
	if s == a.home && also == nil && a.usage.Load() == nil && !s.Capturing() {
		err = a.deallocate(s)
	} else {
		err = a.freeAfterUses(s, also)
	}
	if err != nil {
		a.freed.Store(false)
	}
	return err
}

// awaitOperations waits for the copies and fills that began before the free. Later ones fail.
func (a *allocation) awaitOperations() {
	a.access.Lock()
	defer a.access.Unlock()
}

func (a *allocation) freeAfterUses(s, also *Stream) error {
	uses, capture, born := a.copyOfUses(), s.capture(), a.bornIn()
	inOwnCapture := capture != nil && capture == born
	if capture != nil {
		s.dev.ResidencyOf(a.addr).NoteCapture(s)
	}
	if born != nil && !inOwnCapture { // the pool keeps the block for later launches
		launches, _ := born.work.state()
		uses.AddFence(joinFences(launches))
		a.access.RLock()
		uses.AddFence(region{owner: a}.lastWrite()) // which may be the launch of a graph whose scratch it lies in
		a.access.RUnlock()
	}
	for _, other := range []*Stream{a.home, also} {
		if other == s || inOwnCapture && other == a.home {
			continue
		}
		if err := uses.addHome(other); err != nil {
			return err
		}
	}
	beyond, err := uses.Beyond(s)
	switch {
	case err != nil:
		return err
	case beyond == Fence{} && capture == nil:
		return a.deallocate(s)
	case beyond == Fence{} && inOwnCapture:
		// The pool reuses the block in the order of s. If another stream of the capture has used it, that must wait
		// until s has joined the other. Making s wait would take from the graph the concurrency that it forked for.
		if deferred, err := born.afterBranches(s, a.usage.Load().branches, a.deallocateLate); deferred || err != nil {
			return err
		}
		return a.deallocate(s)
	}
	after, err := uses.standIn(a.dev, s, beyond)
	// A private pool would take a block that a library retains for a graph's, and give it to a checkpoint.
	keptBelow := a.source.properties().ServesGraphs && !a.retained()
	if err != nil || !keptBelow && a.deallocateOnRelease(after) {
		return err
	}
	return a.deallocate(after)
}

// deallocateOnRelease reports whether a graph or an export holds a stand-in, and if so puts the free off until that
// ends.
func (a *allocation) deallocateOnRelease(s *Stream) bool {
	return s.standsFor().OnRelease(func() error {
		(&Uses{addr: a.addr}).declare(s.standsFor()) // again, since a graph may have been launched meanwhile
		return a.deallocateLate(s)
	})
}

// deallocateLate carries out a free that has already returned to its caller, who therefore cannot repeat it.
func (a *allocation) deallocateLate(s *Stream) error {
	return a.dev.Undo(func() error { return a.deallocate(s) })
}

// deallocate gives the block to its resource.
func (a *allocation) deallocate(s *Stream) error {
	if err := a.source.deallocate(a, s); err != nil {
		return a.putOffIfHeld(s, err)
	}
	u := a.usage.Load()
	if u == nil {
		return nil
	}
	u.leakWatch.Stop()
	markReturned := func() error { u.returned.Store(true); return nil }
	if s.standsFor().OnRelease(markReturned) {
		return nil
	}
	return markReturned()
}

// putOffIfHeld deals with a refused free. A resource that cannot hold a block for a graph or an export is given the
// block when that has ended.
func (a *allocation) putOffIfHeld(s *Stream, refusal error) error {
	if errors.Is(refusal, errExported) {
		export, _ := a.source.usesOf(a)
		after, err := (&Uses{addr: a.addr}).standIn(a.dev, s, export)
		if err == nil && a.deallocateOnRelease(after) {
			return nil
		}
		return a.source.deallocate(a, s) // the export may have ended just now
	}
	if errors.Is(refusal, errGraphOpen) && a.deallocateOnRelease(s) {
		return nil
	}
	return refusal
}
