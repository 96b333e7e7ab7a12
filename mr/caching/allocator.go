// Package caching is the stack that most programs want, and the counterpart of PyTorch's caching allocator.
//
// [Open] gives an [Allocator] for each device of a machine, and one of pinned memory. [New] gives one for a device that
// is already open. Each is an ordinary resource, composed of this library's parts:
//
//	adapt.Observe → adapt.MultiStream → a switch for the cache → pool.NewPaged, or pool.New over device.New
//
// So the functions of package mr work on it, and adaptors and private pools can be built on it.
package caching

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool"
)

// An Allocator is a caching resource. Its Allocate and Deallocate are those of the observer, which also takes a history
// and other sinks, labels and annotations.
type Allocator[P mr.Pointer] struct {
	adapt.Observer[P]
	streams *adapt.Ordered[P]
	cache   cacheSwitch[P]
	opts    pool.Options
	paged   bool

	mu       sync.Mutex // guards fraction, and keeps the pool's cap in step with it
	fraction float64
}

// New returns an allocator of dev's memory. Closing it leaves the device open.
func New(dev *mr.Device, opts Options) (*Allocator[device.Ptr], error) {
	c, err := configure(opts)
	if err != nil {
		return nil, err
	}
	return c.forDevice(dev)
}

func (c *config) forDevice(dev *mr.Device) (*Allocator[device.Ptr], error) {
	if dev == nil {
		return nil, fmt.Errorf("%w: the device is nil", mr.ErrNoDevice)
	}
	opts, err := c.Device, error(nil)
	if opts.MaxSize, err = capOf(dev, c.fraction, c.Device.MaxSize); err != nil {
		return nil, err
	}
	if c.threshold > 0 {
		opts.SoftLimit = int(c.threshold * float64(cmp.Or(opts.MaxSize, dev.Info().Memory)))
	}
	p, paged, err := c.newPool(dev, opts)
	if err != nil {
		return nil, err
	}
	a := compose(p, c.Device, device.New(dev), c.neverOn)
	a.paged, a.fraction = paged, c.fraction
	return a, nil
}

func (c *config) newPool(dev *mr.Device, opts pool.Options) (p *pool.Pool[device.Ptr], paged bool, err error) {
	if c.Backing == Pages || c.Backing == Automatic && dev.Info().Paging == driver.Supported {
		p, err = pool.NewPaged(dev, opts)
		if err == nil && opts.MaxSplitSize+opts.MaxUnsplitWaste+opts.ChunkSize > 0 {
			c.notice("the sizes of chunks", "pages move, so splitting strands nothing; see expandable_segments")
		}
		if !errors.Is(err, mr.ErrUnsupported) {
			return p, true, err
		}
		c.notice("paging", err.Error())
	}
	p, err = pool.New(device.New(dev), opts)
	return p, false, err
}

func compose[P mr.Pointer](
	p *pool.Pool[P], opts pool.Options, direct mr.MemoryResource[P], neverOn bool,
) *Allocator[P] {
	a := &Allocator[P]{cache: cacheSwitch[P]{pool: p, direct: direct, neverOn: neverOn}, opts: opts, fraction: 1}
	a.cache.off.Store(neverOn)
	a.streams = adapt.MultiStream[P](&a.cache)
	a.Observer = *adapt.Observe[P](a.streams)
	return a
}

// Name says what is under the cache: "pages" or "chunks".
func (a *Allocator[P]) Name() string {
	if a.paged {
		return "pages"
	}
	return "chunks"
}

// Device returns the device of the memory.
func (a *Allocator[P]) Device() *mr.Device { return a.cache.pool.Device() }

// Free is Deallocate for callers that do not know the block's layout.
func (a *Allocator[P]) Free(p P, s *mr.Stream) error { return mr.Free(a, p, s) }

// UseOn declares that work on s uses the block that p points into. See [adapt.Ordered.UseOn].
func (a *Allocator[P]) UseOn(p P, s *mr.Stream) error { return a.streams.UseOn(p, s) }

// OnPressure adds a callback that may free memory before a request is refused. See [pool.Pool.OnPressure].
func (a *Allocator[P]) OnPressure(callback func(size int) (freed bool)) (remove func()) {
	return a.cache.pool.OnPressure(callback)
}

// EmptyCache gives all idle memory back to the driver, that of private pools too. It may wait for queued work.
func (a *Allocator[P]) EmptyCache(ctx context.Context) error { return mr.Trim(ctx, a, 0) }

// SetCaching switches the cache. While it is off, each new block comes straight from the driver, so that a memory
// checker sees its bounds, and its free waits for the stream. Blocks from before stay valid, and are freed as usual.
func (a *Allocator[P]) SetCaching(on bool) { a.cache.off.Store(!on || a.cache.neverOn) }

// Caching reports whether the cache is on.
func (a *Allocator[P]) Caching() bool { return !a.cache.off.Load() }

// SetMemoryFraction caps the bytes reserved at a share of the device's memory: 1 is no cap, and 0 allows nothing.
// Lowering it stops growth, and frees nothing. The pool's MaxSize option, if it is lower, still holds.
func (a *Allocator[P]) SetMemoryFraction(fraction float64) error {
	if P(0).Kind() != mr.DeviceMemory || a.Device() == nil {
		return fmt.Errorf("%w: a memory fraction needs an allocator of device memory", mr.ErrUnsupported)
	}
	size, err := capOf(a.Device(), fraction, a.opts.MaxSize)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if err = a.cache.pool.SetMaxSize(size); err == nil {
		a.fraction = fraction
	}
	return err
}

// MemoryFraction returns the share of the device's memory that may be reserved.
func (a *Allocator[P]) MemoryFraction() float64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.fraction
}

// capOf returns the lower of two caps. To a pool, 0 means none.
func capOf(dev *mr.Device, fraction float64, maxSize int) (int, error) {
	if !(fraction >= 0 && fraction <= 1) {
		return 0, fmt.Errorf("%w: the memory fraction %v is not from 0 to 1", mr.ErrInvalidLayout, fraction)
	}
	share := max(int(fraction*float64(dev.Info().Memory)), 1)
	if fraction == 1 || maxSize != 0 && maxSize < share {
		return maxSize, nil
	}
	return share, nil
}

// BaseAllocation returns the chunk, or the run of mapped pages, that holds the live block that p points into.
func (a *Allocator[P]) BaseAllocation(p P) (mr.Block[P], error) {
	block, live := a.streams.Lookup(p)
	if !live {
		return block, fmt.Errorf("%w: %#x is in no live block", mr.ErrInvalidPointer, uintptr(p))
	}
	segments := a.cache.pool.Segments()
	if i := slices.IndexFunc(segments, func(s mr.Segment) bool { return p-P(s.Addr) < P(s.Size) }); i >= 0 {
		block = mr.Block[P]{Ptr: P(segments[i].Addr), Layout: mr.Layout{Size: segments[i].Size}}
	}
	return block, nil // one that is not cached is its own base
}

// MappedSizes returns the size of each run of mapped pages, in address order. With chunks there are none.
func (a *Allocator[P]) MappedSizes() (sizes []int) {
	for _, segment := range a.cache.pool.Segments() {
		if segment.Paged {
			sizes = append(sizes, segment.Size)
		}
	}
	return sizes
}

// Snapshot returns the segments and their blocks, with what an attached [adapt.History] knows.
func (a *Allocator[P]) Snapshot() mr.Snapshot {
	history, _ := adapt.SinkOf[*adapt.History](a)
	return history.Snapshot(a.cache.pool.Segments())
}

// Close gives back the memory. It reports live blocks, which can still be freed. See [pool.Pool.Close].
func (a *Allocator[P]) Close() error {
	if a == nil || a.streams == nil {
		return nil
	}
	return errors.Join(a.streams.Close(), a.cache.close())
}
