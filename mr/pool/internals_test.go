package pool

// Check returns an error if the pool's bookkeeping is damaged.
func (e *engine) Check() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.table.Check()
}

// StreamCaches returns how many stream caches the pool has made.
func (p *Pool[P]) StreamCaches() int { return len(p.caches) }
