package pool

import (
	"fmt"

	"github.com/gpumr/gpumr/mr"
)

// SetSoftLimit changes the option SoftLimit; 0 means none. It takes effect when the pool next has to grow.
func (p *Pool[P]) SetSoftLimit(size int) error {
	if size < 0 {
		return fmt.Errorf("%w: the soft limit %d is negative", mr.ErrInvalidLayout, size)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.checkOpen(); err != nil {
		return err
	}
	p.opts.SoftLimit = size
	return nil
}
