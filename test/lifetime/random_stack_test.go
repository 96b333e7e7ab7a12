package lifetime

// This file draws stacks, and builds their base resources, pools, arenas and scopes.

import (
	"errors"
	"io"
	"log/slog"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// Chunks and pages are small, so that a few blocks fill them and memory is soon reused.
const chunkSize = 64 * kib

// drawStack draws a base and up to five layers on it.
func (w *world) drawStack() {
	w.top = w.drawBase()
	w.growStack(w.random.IntN(6))
}

func (w *world) growStack(layers int) {
	for range layers {
		w.top = w.top.grow()
	}
}

func (w *world) drawBase() *layer {
	switch w.random.IntN(12) {
	case 0, 1:
		return w.managedBase()
	case 2:
		return hostVisibleBase(w, "pinned", pinned.New(w.dev))
	case 3:
		lower := w.managedBase().grow()
		return add(w, over("Cast", lower), adapt.Cast[device.Ptr](resourceOf[managed.Ptr](lower)))
	case 4:
		first, second := (builder[device.Ptr]{w, w.deviceBase()}).limit(), w.managedBase()
		spill := adapt.Spill(resourceOf[device.Ptr](first), resourceOf[managed.Ptr](second))
		return add(w, over("Spill", first, second), spill)
	}
	return w.deviceBase()
}

func (w *world) managedBase() *layer { return hostVisibleBase(w, "managed", managed.New(w.dev)) }

func hostVisibleBase[P mr.Pointer](w *world, name string, r mr.MemoryResource[P]) *layer {
	base := add(w, &layer{name: name, role: baseRole, unexportable: true}, r)
	if w.chance(3) {
		return base
	}
	return builder[P]{w, base}.pool()
}

func (w *world) deviceBase() *layer {
	switch w.random.IntN(7) {
	case 0:
		async := must.Get(device.NewAsync(w.dev, device.AsyncOptions{}))
		return add(w, &layer{name: "async", role: baseRole, unexportable: true}, async)
	case 1, 3:
		opts := w.poolOptions()
		opts.MaxSize = units.RoundUp(opts.MaxSize, 2*units.MiB)
		paged := must.Get(pool.NewPaged(w.dev, opts))
		return add(w, &layer{name: "paged", role: poolRole, sleeper: paged}, paged)
	case 2:
		opts := caching.Options{Device: w.poolOptions(), Logger: slog.New(slog.DiscardHandler)}
		opts.Backing = pick(w, caching.Pages, caching.Chunks)
		l, allocator := &layer{name: "caching", role: poolRole}, must.Get(caching.New(w.dev, opts))
		if allocator.Name() == "pages" {
			l.sleeper = allocator
		}
		return add(w, l, allocator)
	}
	base := add(w, &layer{name: "device", role: baseRole}, device.New(w.dev))
	if w.chance(2) {
		return base
	}
	return builder[device.Ptr]{w, base}.pool()
}

func (w *world) poolOptions() pool.Options {
	return pool.Options{ChunkSize: chunkSize, MaxSize: pick(w, 0, 4*chunkSize, 64*chunkSize), Shareable: true}
}

// over describes an adaptor that leaves the contents of new blocks alone.
func over(name string, below ...*layer) *layer {
	l := &layer{name: name, below: below, fresh: below[0].fresh}
	if below[len(below)-1].fresh != l.fresh {
		l.fresh = unknown
	}
	return l
}

// add makes r the resource of l, and l a layer of the world.
func add[P mr.Pointer](w *world, l *layer, r mr.MemoryResource[P]) *layer {
	l.resource, l.number = typed[P]{r}, len(w.layers)
	l.grow = builder[P]{w, l}.drawLayer
	if closer, ok := r.(io.Closer); ok {
		l.finish = closer.Close
	}
	if marker, ok := r.(interface{ UseOn(P, *mr.Stream) error }); ok {
		l.useOn = func(addr uintptr, s *mr.Stream) error { return marker.UseOn(P(addr), s) }
	}
	w.layers = append(w.layers, l)
	w.logf("build %s", l.describe())
	return l
}

func resourceOf[P mr.Pointer](l *layer) mr.MemoryResource[P] { return l.resource.(typed[P]).r }

// A builder puts a layer on top of lower, whose pointer type is P.
type builder[P mr.Pointer] struct {
	*world
	lower *layer
}

func (b builder[P]) upstream() mr.MemoryResource[P] { return resourceOf[P](b.lower) }

func (b builder[P]) drawLayer() *layer {
	if b.chance(2) {
		return pick(b.world, b.pool, b.pool, b.fixed, b.private, b.private, b.private,
			b.arena, b.arena, b.scope, b.scope)()
	}
	return pick(b.world, b.route, b.fallback, b.limit, b.tenant, b.tenants, b.zero, b.guard, b.observe, b.count,
		b.plainAdaptor, b.plainAdaptor, b.plainAdaptor, b.plainAdaptor, b.plainAdaptor, b.plainAdaptor)()
}

// addAllocator adds a layer that hands out parts of larger blocks.
func (b builder[P]) addAllocator(name string, role role, r mr.MemoryResource[P]) *layer {
	return add(b.world, &layer{name: name, role: role, below: []*layer{b.lower}}, r)
}

func (b builder[P]) pool() *layer {
	name, opts := "pool", b.poolOptions()
	if P(0).Kind().HostVisible() && b.chance(2) {
		name, opts.Scratch = "ScratchPool", true
	}
	return b.addAllocator(name, poolRole, must.Get(pool.New(b.upstream(), opts)))
}

func (b builder[P]) fixed() *layer {
	fixed := must.Get(pool.NewFixed(b.upstream(), pool.FixedOptions{BlockSize: chunkSize, BlocksPerChunk: 2}))
	l := b.addAllocator("Fixed", poolRole, fixed)
	l.boundsSize = true
	return l
}

func (b builder[P]) private() *layer {
	opts := pool.PrivateOptions{MaxSize: pick(b.world, 0, 4*chunkSize), NoSplit: b.chance(4), Yield: b.chance(2)}
	private := must.Get(pool.NewPrivate(b.upstream(), opts))
	l := b.addAllocator("Private", privateRole, private)
	l.checkpoint = func() (restorer, error) {
		checkpoint, err := private.Checkpoint()
		return func(s *mr.Stream) (blocks []block, err error) {
			_, created, err := private.Restore(checkpoint, s)
			for _, c := range created {
				blocks = append(blocks, block{uintptr(c.Ptr), c.Layout})
			}
			return blocks, err
		}, err
	}
	return l
}

// arena takes the largest of a few sizes that the layers below can give, and adds nothing if there is none.
func (b builder[P]) arena() *layer {
	for size := pick(b.world, 2, 8) * chunkSize; size >= chunkSize/2; size /= 2 {
		arena, err := pool.NewArena(b.upstream(), size)
		if b.succeeded(err, b.lower.refusals()...) {
			l := b.addAllocator("Arena", arenaRole, arena)
			l.end = arena.Reset
			return l
		}
	}
	return b.lower
}

func (b builder[P]) scope() *layer {
	l := over("Scope", b.lower)
	l.role, l.stream = scopeRole, b.nearStreamOrHost()
	scope := adapt.NewScope(b.upstream(), l.stream.Stream)
	add(b.world, l, scope)
	l.end = func(*mr.Stream) error {
		_, err := scope.End()
		return err
	}
	l.finish = func() error {
		left, err := scope.End()
		return errors.Join(err, wantZero("blocks", left.Blocks))
	}
	return l
}
