package sim

// The CPU's loads and stores make no call, so the detector cannot judge them one by one. It keeps queued work away from
// host memory instead. When work is queued on some bytes they are copied to a shadow, which that work and later work
// use. Once the program has waited for the work, its use settles:
//
//   - The host's bytes are compared with what they were. If they differ, the CPU wrote under the work.
//   - What the work wrote is copied to the host. So a read that comes too early finds the old bytes, on every run.

import (
	"iter"
	"slices"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim/internal/sparse"
)

// A shadow has the bytes of a host memory that have unsettled uses.
type shadow struct {
	bytes    sparse.Bytes // as queued work sees them
	expected sparse.Bytes // as the host has them, unless the CPU has written
	uses     spans.Map[useCounts]
}

type useCounts struct{ all, stores, checked int }

// A hostUse is queued work's use of host memory, until it settles.
type hostUse struct {
	use
	piece    piece
	stores   bool // it may change the bytes
	checked  bool // the CPU's writes are looked for; not under a resource's own work, such as a backup of many GiB
	finished bool // the work has run, or been dropped
	settled  bool
}

// shadowHostMemory turns the views of work that is being queued on s from host memory to its shadow.
func (g *GPU) shadowHostMemory(s *stream, w work) (uses []*hostUse) {
	for i, o := range w.operands {
		if o.Size == 0 || w.views[i][0].memory.host == nil {
			continue
		}
		p := &w.views[i][0] // host memory is never in pieces
		if p.shadowed = true; p.memory.shadow == nil {
			p.memory.shadow = new(shadow)
		}
		u := &hostUse{
			use:   use{s.tick(), o.verb(), w.site, g.lifetimeAt(p.region, int(o.Addr))},
			piece: *p, stores: o.writes && !o.inert, checked: !g.calledFrom(housekeeping, w.site),
		}
		u.begin(o.copied && o.writes)
		g.noteUnsettled(u)
		uses = append(uses, u)
	}
	return uses
}

// begin copies to the shadow those of the use's bytes that are not there yet, and are needed.
func (u *hostUse) begin(overwrites bool) {
	m := u.piece.memory
	for part := range u.count(+1) {
		first := part.Value.all == 1
		if first && !overwrites || u.checked && part.Value.checked == 1 {
			m.shadow.expected.Write(part.Lo, m.host[part.Lo:part.Hi])
		}
		if first {
			m.shadow.bytes.Copy(part.Lo, &m.shadow.expected, part.Lo, part.Hi-part.Lo)
		}
	}
}

// count adds the use to the shadow's counts or takes it away, and yields the new counts of its bytes.
func (u *hostUse) count(change int) iter.Seq[spans.Span[useCounts]] {
	counts := &u.piece.memory.shadow.uses
	lo, hi := u.piece.bounds()
	counts.Update(lo, hi, func(n useCounts) useCounts {
		if n.all += change; u.stores {
			n.stores += change
		}
		if u.checked {
			n.checked += change
		}
		return n
	})
	return slices.Values(slices.Collect(counts.Within(lo, hi)))
}

// release takes a use out of the shadow. The last write of some bytes to go copies them to the host, if it has run.
func (u *hostUse) release() {
	p, shadow := u.piece, u.piece.memory.shadow
	for part := range u.count(-1) {
		size := part.Hi - part.Lo
		if u.stores && u.finished && part.Value.stores == 0 {
			shadow.bytes.ReadWith(part.Lo, p.memory.host[part.Lo:part.Hi], p.memory.fillHost)
			shadow.expected.Copy(part.Lo, &shadow.bytes, part.Lo, size)
		}
		if part.Value.all == 0 {
			shadow.uses.Delete(part.Lo, part.Hi)
			shadow.bytes.Drop(part.Lo, size)
			shadow.expected.Drop(part.Lo, size)
		}
	}
}

func (g *GPU) checkUnchanged(u *hostUse) {
	p, expected := u.piece, &u.piece.memory.shadow.expected
	if at := expected.Mismatch(p.offset, p.hostBytes()); at >= 0 {
		g.report("race on %v:\n\tthe CPU wrote to them, from offset %d, before it had waited for the %v",
			Range{driver.Addr(p.base + p.offset), p.length}, at, u.use)
		expected.Write(p.offset, p.hostBytes()) // so that it is reported once
	}
}
