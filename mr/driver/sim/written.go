package sim

// The detector knows which bytes of device memory hold a value: those that were written since the driver or a pool last
// handed them out. A copy carries that knowledge along, so that moving a buffer that is only partly used is no fault.
// Only a kernel's read is. Like a race, it is judged when the work is queued.
//
// Host memory and memory that another process shares can be written unseen, and always count as written.

import (
	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr/driver"
)

// tracksWrites reports whether the simulator sees every write to a region.
func (r *region) tracksWrites() bool {
	return r.memory.host == nil && r.export == nil && (r.page == nil || r.page.export == nil && !r.page.foreign)
}

// unwritten returns the parts of a view that hold no value, as offsets into it.
func (v view) unwritten() (parts spans.Set) {
	at := 0
	for _, p := range v {
		if shift := at - p.offset; p.tracksWrites() {
			parts.Add(at, at+p.length)
			for written := range p.memory.written.Within(p.bounds()) {
				parts.Delete(written.Lo+shift, written.Hi+shift)
			}
		}
		at += p.length
	}
	return parts
}

func (g *GPU) noteWritten(r Range) {
	for p := range g.piecesIn(r) {
		if p.memory.host == nil {
			p.memory.written.Add(p.bounds())
		}
	}
}

func (g *GPU) noteUnwritten(r Range) {
	for p := range g.piecesIn(r) {
		p.memory.written.Delete(p.bounds())
	}
}

// checkWritten reports a kernel that reads bytes which hold no value, and notes what the work writes. The operands of a
// copy are its sources, followed by their destinations in the same order.
func (g *GPU) checkWritten(w work) {
	for i, o := range w.operands {
		if !o.writes {
			if !o.copied && !w.strays {
				g.reportUnwritten(o.Range, w.views[i].unwritten(), w.site)
			}
			continue
		}
		g.noteWritten(g.withRowPadding(o))
		if !o.copied || w.operands[0].writes {
			continue
		}
		missing := w.views[i-len(w.operands)/2].unwritten()
		for part := range missing.All() {
			g.noteUnwritten(Range{o.Addr + driver.Addr(part.Lo), part.Hi - part.Lo})
		}
	}
}

// withRowPadding returns the range of an operand, and for a row of a pitched copy the padding behind it, as far as its
// block goes. A kernel usually declares a pitched buffer as one range, though it reads only the rows.
func (g *GPU) withRowPadding(o operand) Range {
	r := Range{o.Addr, o.Size + o.pad}
	if b := g.innermostBlockAt(int(o.Addr)); b != nil && o.pad > 0 {
		r.Size = max(o.Size, min(r.Size, int(b.end()-o.Addr)))
	}
	return r
}

func (g *GPU) reportUnwritten(read Range, parts spans.Set, at site) {
	for part := range parts.All() {
		first := Range{read.Addr + driver.Addr(part.Lo), part.Hi - part.Lo}
		allocated := g.regionAt(first.Addr).site
		if b := g.innermostBlockAt(int(first.Addr)); b != nil {
			allocated = b.allocated
		}
		g.report("uninitialized read: %v are read%v\n\tbut nothing has written them since their allocation%v",
			first, at, allocated)
		return
	}
}
