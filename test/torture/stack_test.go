package torture

import (
	"errors"
	"io"
	"log/slog"
	"slices"
	"strings"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

var quiet = slog.New(slog.DiscardHandler)

type resource = mr.MemoryResource[device.Ptr]

// A stack names its layers from the bottom up, as in "pinned pool Zero".
type stack struct {
	layers string
	config sim.Config
}

var (
	likeCUDA = sim.Config{}
	likeHIP  = sim.Config{FreeWaits: true, NoPageAlias: true, OptIn: true}
)

func (st stack) String() string {
	name := st.layers
	if st.config.FreeWaits {
		name += ", Free waits"
	}
	if st.config.NoPageAlias {
		name += ", no aliases"
	}
	return name
}

// A built stack is a resource, with what the tests need to know of it.
type built struct {
	resource
	dev      *mr.Device
	unit     int // a size of which a dozen fill a pool
	capacity int // of each pool, in units
	traits   mrtest.Trait
	blocks   bool // a free may wait for a stream
	poisons  bool // a free that fails may have overwritten the block
	closers  []func() error
	reset    func(*mr.Stream) error // of an arena
	sleeper  models.Memory          // the base, if that is backed by pages
}

// build builds the stack. If that fails, what there is of it must still be closed.
func (b *built) build(st stack) (err error) {
	names := strings.Fields(st.layers)
	b.unit, b.blocks = 1<<20, true
	switch names[0] {
	case "pinned":
		b.unit = 8 << 10 // its bytes are real
		b.resource, err = pile(b, pinned.New(b.dev), names[1:])
	case "managed":
		b.unit = 8 << 10
		b.resource, err = pile(b, managed.New(b.dev), names[1:])
	default:
		if b.resource, err = b.deviceBase(names[0]); err == nil {
			cache, ok := b.resource.(*caching.Allocator[device.Ptr])
			if names[0] == "paged" || ok && cache.Name() == "pages" {
				b.sleeper = b.resource.(models.Memory)
			}
			b.resource, err = pile(b, b.resource, names[1:])
		}
	}
	if err == nil && st.config.FreeWaits { // the detector must be silent both with a Watch on top and with none
		b.resource = mrtest.Watch(b.resource, b.traits)
	}
	return err
}

func (b *built) poolOptions() pool.Options {
	info := b.dev.Info()
	shareable := info.PagesShareable || !info.Overcommits // on Linux it works even where it is no default
	return pool.Options{MaxSize: b.capacity * b.unit, ChunkSize: 2 * b.unit, Shareable: shareable}
}

func (b *built) deviceBase(name string) (resource, error) {
	keep := keeper[device.Ptr]{b}.keep
	b.blocks = name == "device" || name == "async"
	switch name {
	case "async":
		return keep(device.NewAsync(b.dev, device.AsyncOptions{InitialSize: b.unit}))
	case "paged":
		return keep(pool.NewPaged(b.dev, b.poolOptions()))
	case "caching":
		opts := caching.Options{Device: pool.Options{MaxSize: b.capacity * b.unit}, Logger: quiet}
		return keep(caching.New(b.dev, opts))
	case "Spill":
		first, err := keep(pool.New(device.New(b.dev), pool.Options{MaxSize: 4 * b.unit}))
		if err != nil {
			return nil, err
		}
		b.unit, b.traits = 8<<10, mrtest.Scratch // the managed memory is used as device memory
		second, err := keeper[managed.Ptr]{b}.keep(pool.New(managed.New(b.dev), b.poolOptions()))
		return adapt.Spill(adapt.Limit(first, 4*b.unit), second), err
	}
	return device.New(b.dev), nil
}

// pile stacks layers on r, and gives the result the one pointer type that the workloads use.
func pile[P mr.Pointer](b *built, r mr.MemoryResource[P], names []string) (_ resource, err error) {
	for _, name := range names {
		if r, err = (keeper[P]{b}).layer(name, r); err != nil {
			return nil, err
		}
	}
	if same, ok := r.(resource); ok {
		return same, nil
	}
	return adapt.Cast[device.Ptr](r), nil
}

type keeper[P mr.Pointer] struct{ *built }

// keep takes the results of a constructor whose resource must be closed.
func (k keeper[P]) keep(r mr.MemoryResource[P], err error) (mr.MemoryResource[P], error) {
	if err == nil {
		k.closers = append(k.closers, r.(io.Closer).Close)
	}
	return r, err
}

func (k keeper[P]) layer(name string, r mr.MemoryResource[P]) (mr.MemoryResource[P], error) {
	if slices.Contains([]string{"pool", "scratch", "private", "arena", "StreamOrdered"}, name) {
		k.blocks = false
	}
	opts := k.poolOptions()
	switch name {
	case "pool":
		return k.keep(pool.New(r, opts))
	case "scratch":
		k.traits, opts.Scratch = mrtest.Scratch, true
		return k.keep(pool.New(r, opts))
	case "private":
		k.traits = mrtest.ServesGraphs
		return k.keep(pool.NewPrivate(r, pool.PrivateOptions{Yield: true}))
	case "arena":
		arena, err := pool.NewArena(r, 2*opts.MaxSize)
		k.traits, k.reset = mrtest.Arena, arena.Reset
		return k.keep(arena, err)
	case "fixed":
		return k.keep(pool.NewFixed(r, pool.FixedOptions{BlockSize: 6 * k.unit, BlocksPerChunk: 2}))
	case "route":
		small, err := k.keep(pool.NewFixed(r, pool.FixedOptions{BlockSize: 1024, BlocksPerChunk: 8}))
		if err != nil {
			return nil, err
		}
		return pool.Route(r, pool.Bin[P]{MaxSize: 1024, Resource: small})
	case "StreamOrdered":
		return k.keep(adapt.StreamOrdered(r), nil)
	case "MultiStream":
		return k.keep(adapt.MultiStream(r), nil)
	case "Budget":
		return k.charge(r)
	case "Scope":
		scope := adapt.NewScope(r, nil)
		k.closers = append(k.closers, func() error { _, err := scope.End(); return err })
		return scope, nil
	case "Observe":
		tracker := new(adapt.Tracker)
		k.closers = append(k.closers, tracker.Leaks)
		history := adapt.NewHistory(adapt.HistoryOptions{Records: 64, Stacks: adapt.NoStacks})
		return adapt.Observe(r, tracker, history, adapt.LogSink(quiet)), nil
	}
	return k.plainLayer(name, r)
}

// plainLayer makes the layers that need no closing.
func (k keeper[P]) plainLayer(name string, r mr.MemoryResource[P]) (mr.MemoryResource[P], error) {
	switch name {
	case "Align":
		return adapt.Align(r, 1024, 2048), nil
	case "Count":
		return adapt.Count(adapt.Inject(r, adapt.Faults{})), nil
	case "Fallback":
		return adapt.Fallback(adapt.Limit(r, 2*k.unit), r), nil
	case "Guard":
		k.blocks, k.poisons = true, true
		return adapt.Guard(r), nil
	case "Limit":
		return adapt.Limit(r, k.capacity*k.unit), nil
	case "Retry":
		return adapt.Retry(r, 2, func(*mr.OutOfMemoryError) bool { return true }), nil
	case "Watch":
		return mrtest.Watch(r, k.traits), nil
	case "Zero":
		return adapt.Zero(r), nil
	case "Steer":
		if m, ok := r.(mr.MemoryResource[managed.Ptr]); ok {
			steered := adapt.Prefetch(adapt.Advise(m, managed.ReadMostly, managed.OnDevice), managed.OnDevice)
			return steered.(mr.MemoryResource[P]), nil
		}
	}
	return nil, errors.New("no layer " + name)
}

// charge puts r under a tree of budgets, which must be empty in the end.
func (k keeper[P]) charge(r mr.MemoryResource[P]) (mr.MemoryResource[P], error) {
	limit := k.capacity * k.unit
	root, err := adapt.NewBudget(limit, adapt.BudgetOptions{CountPending: true})
	if err != nil {
		return nil, err
	}
	child, err := adapt.NewBudget(limit, adapt.BudgetOptions{Parent: root, Floor: k.unit})
	k.closers = append(k.closers, root.Close, child.Close)
	return adapt.Charge(r, child), err
}

// close closes the layers from the top down. It stops at a failure, and resumes there when it is called again.
func (b *built) close() error {
	for i, closeLayer := range slices.Backward(b.closers) {
		if err := closeLayer(); err != nil {
			return err
		}
		b.closers = b.closers[:i]
	}
	return nil
}
