package lifetime

// These operations capture, launch and close graphs. The model replays a graph's accesses at each launch.

import (
	"fmt"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

const maxGraphs = 4

type graph struct {
	*mr.Graph
	name       string
	accesses   []access
	allocates  bool    // The capture has allocated from a private pool.
	lastLaunch *stream // It is host before the first launch.

	mu     sync.Mutex    // guards resume, which kernels read
	resume chan struct{} // While this channel is open, launches stop after their first write.
}

// An access is a fill of an item, or a copy of it to a result.
type access struct {
	item    *item
	size    int         // A growable item may have another by now.
	written content     // It is unknown for a copy.
	result  driver.Addr // It is 0 for a fill.
}

func (a access) writes() bool { return a.written.known }

func (g *graph) String() string { return g.name }

func (g *graph) uses(it *item) bool {
	return slices.ContainsFunc(g.accesses, func(a access) bool { return a.item == it })
}

// waitWhilePaused is the body of a kernel.
func (g *graph) waitWhilePaused(_, _ [][]byte) {
	g.mu.Lock()
	resume := g.resume
	g.mu.Unlock()
	if resume != nil {
		<-resume
	}
}

// pauseGraph makes launches stop halfway, so that the bytes show it if another graph uses their scratch meanwhile.
func (w *world) pauseGraph() bool {
	g := pickWhere(w, w.graphs, func(g *graph) bool { return g.resume == nil || isClosed(g.resume) })
	if g == nil {
		return false
	}
	w.logf("pause %v", g)
	resume := make(chan struct{})
	g.mu.Lock()
	defer g.mu.Unlock()
	g.resume = resume
	w.holds = append(w.holds, hold{g.name, func() { close(resume) }})
	return true
}

func (w *world) capture() bool {
	if len(w.graphs) == maxGraphs {
		return false
	}
	g, s := &graph{name: fmt.Sprint("graph", w.captures), lastLaunch: host}, w.nearStream()
	w.captures++
	w.logf("capture %v on %v", g, s)
	var inputs []*item
	for range w.random.IntN(3) {
		it := pickWhere(w, w.items, func(it *item) bool { return it.isLive() && !slices.Contains(inputs, it) })
		if it == nil {
			break
		}
		if it.isBare() {
			w.order(s, it.users...) // The capture may free the block, and cannot wait for other streams by then.
		}
		inputs = append(inputs, it)
	}
	var err error
	g.Graph, err = s.Capture(func() error {
		w.record(g, inputs, s)
		return nil
	})
	w.check(err)
	w.logf("end the capture")
	w.graphs = append(w.graphs, g)
	return true
}

// record uses and perhaps frees the inputs, and then allocates scratch and outputs, which could take the inputs' place.
func (w *world) record(g *graph, inputs []*item, s *stream) {
	for _, it := range inputs {
		if w.chance(3) {
			w.recordFill(g, it, s)
		}
		w.recordCopy(g, it, s)
		if w.chance(3) && (!it.isBare() || it.export == nil && len(w.graphsUsing(it)) == 0) {
			w.recordFree(it, s)
		}
	}
	for range 1 + w.random.IntN(3) {
		l := pickWhere(w, w.layers, (*layer).servesCaptures)
		if l == nil {
			return
		}
		// A layer above the private pool may send the request to a resource that refuses a capturing stream.
		var permitted []error
		if l.role != privateRole {
			permitted = append(permitted, mr.ErrCapturing)
		}
		it := w.newItem(l, w.chance(4), s, permitted...)
		if it == nil {
			continue
		}
		it.born, it.content, g.allocates = g, unknown, true
		it.mayBeOverwritten = true // If an adaptor clears the block, that happens only at a launch.
		w.recordFill(g, it, s)
		w.check(w.gpu.Launch(s.Handle(), sim.Kernel{Run: g.waitWhilePaused}))
		w.recordCopy(g, it, s)
		if it.isBare() || w.chance(2) { // Nothing protects a bare output from other graphs.
			w.recordFree(it, s)
		}
	}
}

func (w *world) recordFill(g *graph, it *item, s *stream) {
	c := w.newContent()
	w.logf("  fill %v with %#02x", it, c.value)
	w.check(it.memory.Fill(c.value, s.Stream))
	g.accesses = append(g.accesses, access{item: it, size: it.layout.Size, written: c})
}

func (w *world) recordCopy(g *graph, it *item, s *stream) {
	w.logf("  read %v", it)
	result := w.newResult(it.layout.Size)
	if err := w.anyCopy(it)(result, it.memory, s.Stream); !w.foundOverwritten(it, err) {
		w.check(err)
		g.accesses = append(g.accesses, access{item: it, size: result.Size(), result: driver.Addr(result.Ptr())})
	}
}

func (w *world) recordFree(it *item, s *stream) {
	w.logf("  free %v", it)
	switch {
	case !it.isBare() && w.chance(2):
		it.freed = w.succeeded(it.buffer.Free())
	case !it.isBare():
		it.freed = w.succeeded(it.buffer.FreeOn(s.Stream))
	case it.born != nil:
		it.freed = w.succeeded(it.layer.deallocate(it.addr, it.layout, s.Stream))
	default: // A base resource cannot hold a block for the graph.
		it.freed = w.succeeded(it.layer.deallocate(it.addr, it.layout, s.Stream), mr.ErrCapturing)
	}
}

func (w *world) launch() bool {
	if len(w.graphs) == 0 {
		return false
	}
	g, s := pick(w, w.graphs...), w.nearStream()
	line := w.logf("launch %v on %v", g, s)
	w.orderLaunch(g, s)
	err := g.Launch(s.Stream)
	for _, a := range g.accesses {
		if a.item.born != g && !a.writes() && w.foundOverwritten(a.item, err) {
			return false
		}
	}
	w.check(err)

	g.lastLaunch = s
	for _, a := range g.accesses {
		switch size := a.item.layout.Size; {
		case !a.writes():
			a.item.users.add(s)
			w.expect(line, sim.RangeOf(a.result, min(a.size, size)), a.item.content, s)
		case a.size < size:
			a.item.noteWrite(unknown, s)
		default:
			a.item.noteWrite(a.written, s)
		}
	}
	if g.allocates {
		for _, it := range w.items {
			it.mayBeOverwritten = it.born != nil && it.born != g
		}
	}
	return true
}

// orderLaunch makes s wait for the work that the user must order the launch after.
func (w *world) orderLaunch(g *graph, s *stream) {
	w.order(s, g.lastLaunch) // Two launches of one graph write the same results.
	for _, a := range g.accesses {
		if a.item.born != g {
			w.prepare(a.item, a.writes(), s)
		} else if !a.item.freed {
			w.order(s, a.item.users...)
		}
	}
}

func (w *world) closeRandomGraph() bool {
	if len(w.graphs) == 0 {
		return false
	}
	w.closeGraph(pick(w, w.graphs...))
	return true
}

func (w *world) closeGraph(g *graph) {
	w.logf("close %v", g)
	w.graphs = slices.DeleteFunc(w.graphs, func(other *graph) bool { return other == g })
	w.check(g.Close())
}
