package caching

import (
	"context"
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pinned"
)

// Sleep gives back all of the allocator's memory, and keeps its addresses. See [pool.Pool.Sleep]. The error matches
// [mr.ErrUnsupported] unless the allocator's Name is "pages", and no block from while the cache was off is live.
func (a *Allocator[P]) Sleep(ctx context.Context, backup mr.MemoryResource[pinned.Ptr]) error {
	below := a.stack()
	if err := below.cache.checkPaged(); err != nil {
		return err
	}
	if err := below.streams.Trim(ctx, 0); err != nil { // or the frees that it has put off would be saved as live
		return err
	}
	if live := below.cache.uncached.Load(); live > 0 {
		return fmt.Errorf("%w: the allocator cannot sleep with %d live block(s) from while the cache was off",
			mr.ErrUnsupported, live)
	}
	return below.cache.pool.Sleep(ctx, backup)
}

// Wake restores the blocks at the same addresses, or else leaves the allocator asleep. See [pool.Pool.Wake].
func (a *Allocator[P]) Wake(ctx context.Context) error {
	cache := &a.stack().cache
	if err := cache.checkPaged(); err != nil {
		return err
	}
	return cache.pool.Wake(ctx)
}

// Asleep reports whether the allocator is asleep, or on its way there or back.
func (a *Allocator[P]) Asleep() bool {
	p := a.stack().cache.pool
	return p != nil && p.Asleep()
}

func (c *cacheSwitch[P]) checkPaged() error {
	if c.name != "pages" {
		return fmt.Errorf("%w: only an allocator of pages can sleep, and this one has %s", mr.ErrUnsupported, c.name)
	}
	return nil
}
