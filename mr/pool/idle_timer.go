package pool

// The idle timer gives back memory that is already idle, and never waits for a fence.

import "context"

// releaseIdle gives back what was not needed since its last call. It takes the lock.
func (e *engine) releaseIdle() {
	e.mu.Lock()
	defer e.mu.Unlock()
	needed := e.takeRecentPeak()
	if e.table.Count.Added != e.allocationsAtTick {
		e.allocationsAtTick = e.table.Count.Added
		needed += needed / 4 // a busy pool needs room between its blocks too, and would only grow again
	}
	if e.stats.Reserved.Current > needed {
		// There is no caller to report a failure to. It loses no memory, and the next Trim or Close meets it again.
		_ = e.collect(nil, everyCache)
		_ = e.backing.shrink(context.Background(), needed+e.stats.Pending)
	}
}
