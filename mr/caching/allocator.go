// Package caching is the stack that most programs want, and the counterpart of PyTorch's caching allocator.
//
// [Open] gives an [Allocator] for each device of a machine, and one of pinned memory. [New] gives one for a device that
// is already open. Each is an ordinary resource, composed of this library's parts:
//
//	adapt.Observe → adapt.MultiStream → a switch for the cache → pool.NewPaged, or pool.New over device.New
//
// So the functions of package mr and [adapt.SnapshotOf] work on it, and adaptors and private pools can be built on it.
package caching

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pool"
)

// An Allocator is a caching resource with an [adapt.Observer] built in.
type Allocator[P mr.Pointer] struct {
	observer *adapt.Observer[P]
	initial  stack[P] // held by value, to spare the warm path a load
	gate     *gate[P] // nil unless the memory is pinned; it then has the stack that is in use

	properties mr.Properties // every buffer asks, so this spares it the walk down the layers

	threshold    float64 // the share of the cap that is the soft limit, or 0
	settingsText string

	mu       sync.Mutex // guards fraction and the gate, and keeps the cache's settings in step with them
	fraction float64
}

// A stack is the layers below an allocator's observer.
type stack[P mr.Pointer] struct {
	streams *adapt.Ordered[P]
	cache   cacheSwitch[P]
	dev     *mr.Device
}

func (a *Allocator[P]) stack() *stack[P] {
	if a.gate != nil {
		return a.gate.current.Load()
	}
	return &a.initial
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
	cache, err := c.newStore(dev)
	if err != nil {
		return nil, err
	}
	a := &Allocator[device.Ptr]{fraction: c.fraction, threshold: c.threshold, settingsText: strings.Join(c.texts, ",")}
	a.observe(a.initial.init(cache, c.Device, device.New(dev), c.neverOn).streams)
	return a, nil
}

func (s *stack[P]) init(cache store[P], opts pool.Options, direct mr.MemoryResource[P], neverOn bool) *stack[P] {
	s.dev = mr.DeviceOf(direct)
	s.cache = cacheSwitch[P]{store: cache, opts: opts, direct: direct, neverOn: neverOn}
	s.cache.links = [2]mr.Link{mr.LinkTo(cache.resource), mr.LinkTo(direct)}
	s.cache.off.Store(neverOn)
	s.streams = adapt.MultiStream[P](&s.cache)
	s.streams.SkipLiveCheck() // the pool and the switch report live blocks
	return s
}

// observe gives a new allocator an observer of top, which is the top of its stack or a gate to that.
func (a *Allocator[P]) observe(top mr.MemoryResource[P]) {
	a.observer, a.properties = adapt.Observe(top), mr.PropertiesOf(top)
}

// Properties implements [mr.PropertyReporter].
func (a *Allocator[P]) Properties() mr.Properties { return a.properties }

// Upstream returns the top of the stack that the allocator is made of.
func (a *Allocator[P]) Upstream() mr.MemoryResource[P] { return a.observer }

// Observer returns the built-in observer, which takes a history and other sinks, labels and annotations.
func (a *Allocator[P]) Observer() *adapt.Observer[P] { return a.observer }

// Name says what is under the cache: "pages", "chunks" or "async".
func (a *Allocator[P]) Name() string { return a.stack().cache.name }

// Device returns the device of the memory. For [Machine.Pinned] that is the device which pins it: the call opens one if
// there is none yet, and returns nil if it cannot.
func (a *Allocator[P]) Device() *mr.Device {
	if dev := a.stack().dev; dev != nil {
		return dev
	}
	return a.gate.Device()
}

// Free is Deallocate for callers that do not know the block's layout.
func (a *Allocator[P]) Free(p P, s *mr.Stream) error { return mr.Free(a, p, s) }

// Resize implements [mr.Resizer]. Call it through [mr.Resize].
func (a *Allocator[P]) Resize(c mr.Resizing[P]) error {
	if err := c.CheckAsked(a); err != nil {
		return err
	}
	return c.PassTo(a.observer)
}

// UseOn declares that work on s uses the block that p points into. See [adapt.Ordered.UseOn].
func (a *Allocator[P]) UseOn(p P, s *mr.Stream) error { return a.stack().streams.UseOn(p, s) }

// OnPressure adds a callback that may free memory before a request is refused. See [pool.Pool.OnPressure].
// The driver's own pool calls none; put [adapt.Retry] on top of it.
func (a *Allocator[P]) OnPressure(callback func(size int) (freed bool)) (remove func()) {
	if a.gate != nil && callback != nil {
		return a.gate.onPressure.add(callback)
	}
	if a.stack().cache.pool == nil {
		return func() {}
	}
	return a.stack().cache.pool.OnPressure(callback)
}

// EmptyCache gives all idle memory back to the driver, that of private pools too. It may wait for queued work.
func (a *Allocator[P]) EmptyCache(ctx context.Context) error { return mr.Trim(ctx, a, 0) }

// SetCaching switches the cache. While it is off, each new block comes straight from the driver, so that a memory
// checker sees its bounds, and its free waits for the stream. Blocks from before stay valid, and are freed as usual.
func (a *Allocator[P]) SetCaching(on bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	cache := &a.stack().cache
	cache.off.Store(!on || cache.neverOn)
}

// Caching reports whether the cache is on.
func (a *Allocator[P]) Caching() bool { return !a.stack().cache.off.Load() }

// SetMemoryFraction caps the bytes reserved at a share of the device's memory: 1 is no cap, and 0 allows nothing.
// Lowering it stops growth, and frees nothing. The pool's MaxSize option, if it is lower, still holds.
// A garbage collection threshold is a share of the cap, and moves with it.
func (a *Allocator[P]) SetMemoryFraction(fraction float64) error {
	if P(0).Kind() != mr.DeviceMemory {
		return fmt.Errorf("%w: a memory fraction needs an allocator of device memory", mr.ErrUnsupported)
	}
	size, err := capOf(a.Device(), fraction, a.stack().cache.opts.MaxSize)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if err = a.stack().cache.setCap(size); err != nil {
		return err
	}
	if a.fraction = fraction; a.threshold == 0 {
		return nil
	}
	return a.stack().cache.setSoftLimit(softLimitOf(a.stack().dev, a.threshold, size, 0))
}

// MemoryFraction returns the share of the device's memory that may be reserved.
func (a *Allocator[P]) MemoryFraction() float64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.fraction
}

func checkFraction(fraction float64) error {
	if !(fraction >= 0 && fraction <= 1) {
		return fmt.Errorf("%w: the memory fraction %v is not from 0 to 1", mr.ErrInvalidLayout, fraction)
	}
	return nil
}

// capOf returns the lower of two caps. To a pool, 0 means none.
func capOf(dev *mr.Device, fraction float64, maxSize int) (int, error) {
	if err := checkFraction(fraction); err != nil {
		return 0, err
	}
	share := max(int(fraction*float64(dev.Info().Memory)), 1)
	if fraction == 1 || maxSize != 0 && maxSize < share {
		return maxSize, nil
	}
	return share, nil
}

// BaseAllocation returns the chunk, or the run of mapped pages, that holds the live block that p points into.
func (a *Allocator[P]) BaseAllocation(p P) (mr.Block[P], error) {
	block, live := mr.Lookup(a, p)
	if !live {
		return block, fmt.Errorf("%w: %#x is in no live block", mr.ErrInvalidPointer, uintptr(p))
	}
	segments := mr.SegmentsOf(a)
	if i := slices.IndexFunc(segments, func(s mr.Segment) bool { return p-P(s.Addr) < P(s.Size) }); i >= 0 {
		block = mr.Block[P]{Ptr: P(segments[i].Addr), Layout: mr.Layout{Size: segments[i].Size}}
	}
	return block, nil // one from the driver is its own base
}

// MappedSizes returns the size of each run of mapped pages, in address order. With chunks there are none.
func (a *Allocator[P]) MappedSizes() (sizes []int) {
	for _, segment := range mr.SegmentsOf(a) {
		if segment.Paged {
			sizes = append(sizes, segment.Size)
		}
	}
	return sizes
}

// Close gives back the memory. It reports live blocks, which can still be freed. See [pool.Pool.Close].
func (a *Allocator[P]) Close() error {
	if a.gate != nil {
		a.gate.close()
	}
	return errors.Join(a.stack().streams.Close(), a.stack().cache.close())
}
