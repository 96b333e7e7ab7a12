package pool

// Check returns an error if the pool's bookkeeping is damaged.
func (p *Pool[P]) Check() error {
	p.e.mu.Lock()
	defer p.e.mu.Unlock()
	return p.e.table.Check()
}

// Check is as [Pool.Check].
func (p *Private[P]) Check() error { return p.inner.Check() }

// Lanes returns how many lanes the pool has made.
func (p *Pool[P]) Lanes() int { return len(p.e.all) }
