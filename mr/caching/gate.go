package caching

// Every layer but the observer is tied to its device when it is made. So an allocator that is to choose its device late
// starts with an empty stack, which answers questions and refuses frees. A gate between the observer and that stack
// replaces it with the real one, when a block or the device is first wanted. Callbacks are kept in the gate, so that
// they outlast the change.

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

type gate[P mr.Pointer] struct {
	owner      *Allocator[P]
	current    atomic.Pointer[stack[P]] // the owner's initial stack, and then the real one
	watchers   roster[func(mr.SegmentChange)]
	onPressure roster[func(size int) bool]

	// build makes the real stack, over a pool of ours. It is nil once the allocator is closed. Guarded by owner.mu.
	build func(caller *mr.Device) (*stack[P], error)
}

// addGate gives a new allocator a gate to its initial stack, which is empty and stays in use until the gate calls build.
func (a *Allocator[P]) addGate(build func(caller *mr.Device) (*stack[P], error)) {
	a.gate = &gate[P]{owner: a, build: build}
	a.gate.current.Store(&a.initial)
	a.observe(a.gate)
}

// open sees that the owner has its real stack. The device of the caller may be nil. After a failure it can be repeated.
func (g *gate[P]) open(caller *mr.Device) error {
	if g.isOpen() {
		return nil
	}
	initial, err := g.replaceStack(caller)
	for _, segment := range initial {
		g.report(mr.SegmentChange{Addr: segment.Addr, Size: segment.Size, Added: true})
	}
	return err
}

func (g *gate[P]) isOpen() bool { return g.ChosenDevice() != nil }

// ChosenDevice implements late.Binder.
func (g *gate[P]) ChosenDevice() *mr.Device { return g.owner.stack().dev }

// replaceStack returns the segments that the real stack starts with, unless another goroutine has built it.
func (g *gate[P]) replaceStack(caller *mr.Device) (initial []mr.Segment, _ error) {
	g.owner.mu.Lock()
	defer g.owner.mu.Unlock()
	if g.isOpen() {
		return nil, nil
	}
	if g.build == nil {
		return nil, fmt.Errorf("the allocator is %w", mr.ErrClosed)
	}
	built, err := g.build(caller)
	if err != nil {
		return nil, err
	}
	built.cache.off.Store(!g.owner.Caching())
	built.cache.WatchSegments(g.report)
	built.cache.pool.OnPressure(func(size int) bool {
		return slices.ContainsFunc(g.onPressure.all(), func(callback func(int) bool) bool { return callback(size) })
	})
	initial = built.cache.pool.Segments()
	g.current.Store(built)
	return initial, nil
}

// close keeps the owner's stack from being replaced.
func (g *gate[P]) close() {
	g.owner.mu.Lock()
	defer g.owner.mu.Unlock()
	g.build = nil
}

func (g *gate[P]) report(change mr.SegmentChange) {
	for _, watch := range g.watchers.all() {
		watch(change)
	}
}

func (g *gate[P]) below() mr.MemoryResource[P] { return g.owner.stack().streams }

func (g *gate[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := l.CheckFixed(); err != nil || l.Size == 0 {
		return 0, err
	}
	if err := g.open(s.Device()); err != nil {
		return 0, err
	}
	return g.below().Allocate(l, s)
}

func (g *gate[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return g.below().Deallocate(p, l, s)
}

func (g *gate[P]) Resize(c mr.Resizing[P]) error { return c.PassTo(g.below()) }

// Device opens the gate, since whoever asks may keep the answer.
func (g *gate[P]) Device() *mr.Device {
	_ = g.open(nil) // the next allocation meets the error again
	return g.ChosenDevice()
}

// Upstream hides the empty stack, where whatever was set would be lost.
func (g *gate[P]) Upstream() mr.MemoryResource[P] {
	if !g.isOpen() {
		return nil
	}
	return g.below()
}

func (g *gate[P]) Properties() mr.Properties { return mr.PropertiesOf(g.below()) }

func (g *gate[P]) Stats() mr.Stats { return g.owner.Stats() }

func (g *gate[P]) Lookup(p P) (mr.Block[P], bool) { return mr.Lookup(g.below(), p) }

func (g *gate[P]) InSegment(addr driver.Addr) bool { return mr.InSegment(g.below(), P(addr)) }

func (g *gate[P]) Segments() []mr.Segment { return mr.SegmentsOf(g.below()) }

func (g *gate[P]) WatchSegments(watch func(mr.SegmentChange)) (stop func()) {
	if watch == nil {
		return func() {}
	}
	return g.watchers.add(watch)
}
