package pool

// Check returns an error if the pool's bookkeeping is damaged.
func (e *engine) Check() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.table.Check()
}

// Lanes returns how many lanes the pool has made.
func (p *Pool[P]) Lanes() int { return len(p.all) }
