package sim

// The race detector must know who is asking: the program, or a resource for its own ends. Package mr says so through
// package witness, for the built-in resources and for anyone else's alike.

import (
	"reflect"
	"runtime"
	"slices"

	"github.com/gpumr/gpumr/internal/witness"
	"github.com/gpumr/gpumr/mr/driver"
)

var _ witness.Device = (*device)(nil)

type stamp struct {
	gpu   *GPU
	clock clock
}

func (d *device) Stamp(h driver.Event) witness.Stamp {
	g := d.gpu
	if !g.config.Races {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	e := g.events.lookup(h)
	if e == nil || e.last == nil {
		return nil
	}
	e.stamped = true
	return &stamp{g, e.last.clock}
}

func (d *device) Synchronized() {
	d.gpu.mu.Lock()
	defer d.gpu.mu.Unlock()
	d.gpu.epoch++
	for s := range d.gpu.unsettled {
		d.gpu.settleAwaited(s)
	}
}

func (d *device) AwaitedUses(addr driver.Addr) {
	d.gpu.eachLifetime(addr, func(l *lifetime) {
		complete := slices.DeleteFunc(slices.Clone(l.declaredUses), func(k tick) bool { return !k.before(nil) })
		d.gpu.observeWork(complete, true)
	})
}

// Housekeep does nothing but leave its frame on the call stack, for [GPU.calledFrom] to find.
func (d *device) Housekeep(f func() error) error { return f() }

func (d *device) NewWatcher(scratch bool) witness.Watcher {
	if !d.gpu.config.Races {
		return nil
	}
	return &allocator{gpu: d.gpu, WatchOptions: WatchOptions{Scratch: scratch}}
}

func (st *stamp) Awaited() {
	st.gpu.mu.Lock()
	defer st.gpu.mu.Unlock()
	st.gpu.observeWork(st.clock, true)
}

func (st *stamp) Precedes(d driver.Device, h driver.Stream) {
	g := st.gpu
	g.mu.Lock()
	defer g.mu.Unlock()
	if s, known := g.streamOf(witness.Order{Device: d, Stream: h}); known {
		s.after = s.after.join(st.clock)
	} else {
		g.observeWork(st.clock, true) // the stream is another back end's, so the wait counts as the host's
	}
}

func (st *stamp) Covers(addr driver.Addr) {
	st.gpu.eachLifetime(addr, func(l *lifetime) { l.declaredUses = l.declaredUses.join(st.clock) })
}

// eachLifetime takes the lock, and visits the lifetimes of the allocation and the watched blocks that hold addr.
func (g *GPU) eachLifetime(addr driver.Addr, visit func(*lifetime)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if r := g.regionAt(addr); r != nil && r.lifetime != nil {
		visit(r.lifetime)
	}
	for b := range g.blocksIn(Range{addr, 1}) {
		if b.lifetime != nil {
			visit(b.lifetime)
		}
	}
}

// A role says why a call is not the program's own.
type role uint8

const (
	housekeeping role = 1 << iota // it comes from within mr.Device.Housekeep
	watching                      // it comes from within a call that a Watcher runs
)

// roleAt returns the role of one entry of a call stack. It is remembered, since resolving an entry is slow.
func (g *GPU) roleAt(pc uintptr) role {
	r, known := g.roles[pc]
	if !known {
		frame, _ := runtime.CallersFrames([]uintptr{pc}).Next()
		switch frame.Function {
		case nameOf((*device).Housekeep):
			r = housekeeping
		case nameOf((*Watcher).Allocate), nameOf((*Watcher).Resize):
			r = watching
		}
		g.roles[pc] = r
	}
	return r
}

func nameOf[F any](function F) string {
	return runtime.FuncForPC(reflect.ValueOf(function).Pointer()).Name()
}

// calledFrom reports whether any frame of a call stack has a role.
func (g *GPU) calledFrom(r role, stack site) bool {
	return slices.ContainsFunc(stack, func(pc uintptr) bool { return g.roleAt(pc)&r != 0 })
}
