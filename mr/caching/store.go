package caching

import (
	"cmp"
	"errors"
	"math"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool"
)

// A store is the resource that keeps an allocator's freed memory.
type store[P mr.Pointer] struct {
	name     string
	resource mr.MemoryResource[P]
	pool     *pool.Pool[P]        // the same, or nil if the pool is the driver's
	setCap   func(size int) error // 0 means none
	release  func() error
}

func poolStore[P mr.Pointer](name string, p *pool.Pool[P], err error) (store[P], error) {
	if err != nil {
		return store[P]{}, err
	}
	return store[P]{name: name, resource: p, pool: p, setCap: p.SetMaxSize, release: p.Close}, nil
}

func (c *config) newStore(dev *mr.Device) (_ store[device.Ptr], err error) {
	opts := c.Device
	if opts.MaxSize, err = capOf(dev, c.fraction, c.Device.MaxSize); err != nil {
		return store[device.Ptr]{}, err
	}
	if c.threshold > 0 {
		opts.SoftLimit = int(c.threshold * float64(cmp.Or(opts.MaxSize, dev.Info().Memory)))
	}
	if c.Backing == Async {
		return c.asyncStore(dev, opts)
	}
	if c.Backing == Pages || c.Backing == Automatic && dev.Info().Paging == driver.Supported {
		p, err := pool.NewPaged(dev, opts)
		if err == nil && sizesChunks(opts) {
			c.notice("the sizes of chunks", "pages move, so splitting strands nothing; see expandable_segments")
		}
		if !errors.Is(err, mr.ErrUnsupported) {
			return poolStore("pages", p, err)
		}
		c.notice("paging", err.Error())
	}
	p, err := pool.New(device.New(dev), opts)
	return poolStore("chunks", p, err)
}

func sizesChunks(opts pool.Options) bool {
	return opts.MaxSplitSize != 0 || opts.MaxUnsplitWaste != 0 || opts.ChunkSize != 0
}

// asyncStore caps the bytes in use, since what the driver reserves is out of reach.
func (c *config) asyncStore(dev *mr.Device, opts pool.Options) (store[device.Ptr], error) {
	if sizesChunks(opts) || opts.Round != nil || opts.SoftLimit != 0 || opts.Headroom != 0 || opts.IdleTimeout != 0 {
		c.notice("the pool's options, but for its initial and maximum sizes", "the driver's own pool is in use")
	}
	limitOf := func(size int) int { return cmp.Or(size, math.MaxInt) }
	budget, err := adapt.NewBudget(limitOf(opts.MaxSize), adapt.BudgetOptions{})
	if err != nil {
		return store[device.Ptr]{}, err
	}
	async, err := device.NewAsync(dev, device.AsyncOptions{InitialSize: opts.InitialSize, Logger: c.Logger})
	return store[device.Ptr]{
		name: "async", resource: adapt.Charge(async, budget), release: async.Close,
		setCap: func(size int) error { return budget.SetLimit(limitOf(size)) },
	}, err
}
