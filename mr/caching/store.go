package caching

import (
	"cmp"
	"errors"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool"
)

// A store is the resource that keeps an allocator's freed memory.
type store[P mr.Pointer] struct {
	name     string
	resource mr.MemoryResource[P]
	pool     *pool.Pool[P] // the same, or nil if the pool is the driver's

	setCap, setSoftLimit func(size int) error // 0 means none
	children             func() []pool.Child
	active               func() (count, bytes mr.Gauge)
	release              func() error
}

func poolStore[P mr.Pointer](name string, p *pool.Pool[P], err error) (store[P], error) {
	if err != nil {
		return store[P]{}, err
	}
	return store[P]{
		name: name, resource: p, pool: p, setCap: p.SetMaxSize, setSoftLimit: p.SetSoftLimit,
		children: p.Children, active: p.Active, release: p.Close,
	}, nil
}

func (c *config) newStore(dev *mr.Device) (_ store[device.Ptr], err error) {
	opts := c.Device
	if opts.MaxSize, err = capOf(dev, c.fraction, c.Device.MaxSize); err != nil {
		return store[device.Ptr]{}, err
	}
	opts.SoftLimit = softLimitOf(dev, c.threshold, opts.MaxSize, opts.SoftLimit)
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

// softLimitOf returns the threshold's share of the cap or of the device, if there is a threshold.
func softLimitOf(dev *mr.Device, threshold float64, maxSize, otherwise int) int {
	if threshold == 0 {
		return otherwise
	}
	return max(int(threshold*float64(cmp.Or(maxSize, dev.Info().Memory))), 1)
}
