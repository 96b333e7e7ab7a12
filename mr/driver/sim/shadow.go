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

type useCounts struct{ all, writes, checked int }

// A hostUse is queued work's use of host memory, until it settles.
type hostUse struct {
	use
	piece    piece
	checked  bool // the CPU's writes are looked for; not under a resource's own work, such as a backup of many GiB
	finished bool // the work has run, or been dropped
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
			piece: *p, checked: !g.calledFrom(housekeeping, w.site),
		}
		u.begin(o.copied && o.writes)
		uses = append(uses, u)
	}
	g.hostUses = append(g.hostUses, uses...)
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
		if n.all += change; u.verb == verbWrite {
			n.writes += change
		}
		if u.checked {
			n.checked += change
		}
		return n
	})
	return slices.Values(slices.Collect(counts.Within(lo, hi)))
}

// settleAwaited settles the uses that the program has waited for, and those of freed blocks that are idle.
func (g *GPU) settleAwaited() { g.settleIf((*hostUse).cannotRace) }

// settleMemory settles the uses of a memory that the host has seen complete. It is for a driver call that reads, writes
// or frees the memory, where a missing wait is reported as such.
func (g *GPU) settleMemory(m *memory) {
	if m.shadow != nil {
		g.settleIf(func(u *hostUse) bool { return u.piece.memory == m && (u.before(nil) || u.piece.queued == 0) })
	}
}

func (g *GPU) settleIf(due func(*hostUse) bool) {
	g.hostUses = slices.DeleteFunc(g.hostUses, func(u *hostUse) bool {
		if !u.finished || !due(u) {
			return false
		}
		g.settle(u)
		return true
	})
}

func (g *GPU) settle(u *hostUse) {
	p, shadow := u.piece, u.piece.memory.shadow
	if u.checked {
		g.checkUnchanged(u)
	}
	for part := range u.count(-1) {
		size := part.Hi - part.Lo
		if u.verb == verbWrite && part.Value.writes == 0 {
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
