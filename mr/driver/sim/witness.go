package sim

// Who is asking: the program, or the library for its own ends. Package mr says so through package witness. The
// resources above it use the same calls as the program does, so they are known by the call stack.

import (
	"runtime"
	"slices"
	"strings"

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
	g := d.gpu
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.programAsks() {
		g.epoch++
	}
}

func (st *stamp) Awaited() {
	st.gpu.mu.Lock()
	defer st.gpu.mu.Unlock()
	if !st.clock.spent() {
		st.clock.observe(st.gpu.programAsks())
	}
}

func (st *stamp) Precedes(d driver.Device, h driver.Stream) {
	g := st.gpu
	g.mu.Lock()
	defer g.mu.Unlock()
	if st.clock.spent() || !g.programAsks() {
		return
	}
	if s, known := g.ordered(Order{Device: d, Stream: h}); known {
		s.after = s.after.join(st.clock)
	} else {
		st.clock.observe(true) // the stream is another back end's, which the host stands for
	}
}

func (st *stamp) Covers(addr driver.Addr) {
	g := st.gpu
	g.mu.Lock()
	defer g.mu.Unlock()
	if r := g.regionAt(addr); r != nil {
		r.life.cover(st.clock)
	}
	for b := range g.blocksIn(Range{addr, 1}) {
		b.life.cover(st.clock)
	}
}

// A role says whose code a stack frame is.
type role uint8

const (
	program  role = 1 << iota
	resource      // the library's, where it waits and frees as its cache happens to need
	carver        // a resource that hands out parts of what it allocates
	watcher
)

func roleOf(f runtime.Frame) role {
	switch name := strings.TrimPrefix(f.Function, module); {
	case !inLibrary(f), name == "mr.region.queue": // which always waits, and for nothing but its own work
		return program
	case strings.HasPrefix(name, "mr/pool."):
		return resource | carver
	case strings.HasPrefix(name, "mr/adapt."), strings.HasPrefix(name, "mr/device."),
		strings.HasPrefix(name, "mr.AllocateContext"):
		return resource
	case strings.HasPrefix(name, "mr/driver/sim.(*Watcher)."):
		return watcher
	}
	return 0
}

// roleAt is roleOf for an entry of a call stack, remembered since naming a frame is slow.
func (g *GPU) roleAt(pc uintptr) role {
	r, known := g.roles[pc]
	if !known {
		f, _ := runtime.CallersFrames([]uintptr{pc}).Next()
		r = roleOf(f)
		g.roles[pc] = r
	}
	return r
}

// programAsks reports whether a wait or a query is the program's own, and not that of a resource which it has called.
func (g *GPU) programAsks() bool {
	if !g.config.Races {
		return false
	}
	var stack [16]uintptr // mr's own calls are not so deep
	for _, pc := range stack[:runtime.Callers(3, stack[:])] {
		if r := g.roleAt(pc); r&(program|resource) != 0 {
			return r == program
		}
	}
	return true
}

// within reports whether any frame of a call stack has a role.
func (g *GPU) within(r role, stack site) bool {
	return slices.ContainsFunc(stack, func(pc uintptr) bool { return g.roleAt(pc)&r != 0 })
}
