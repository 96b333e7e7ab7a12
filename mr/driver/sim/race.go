package sim

import (
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/internal/spans"
)

// A use is one piece of work's access to memory.
type use struct {
	tick
	verb     string
	site     site
	lifetime *lifetime
}

const (
	verbRead     = "read"
	verbWrite    = "write"
	verbAllocate = "allocation"
)

func (u use) String() string { return fmt.Sprintf("%s on %v%v", u.verb, u.stream, u.site) }

// unorderedUse returns a use of a region that its free on s would not follow. A nil stream is the host.
func (g *GPU) unorderedUse(r *region, s *stream) (use, bool) {
	for _, u := range r.uses {
		if !g.precedesFree(u, s, r.lifetime) {
			return u, true
		}
	}
	return use{}, false
}

// addTo returns a copy of uses with u added, and without the uses that u follows. A read replaces no write, since later
// reads must still be checked against the write.
func (u use) addTo(uses []use) []use {
	return append(slices.DeleteFunc(slices.Clone(uses), func(old use) bool {
		return old.cannotRace() || old.precedes(u.stream, u.lifetime) && (u.verb != verbRead || old.verb == verbRead)
	}), u)
}

// A history holds the uses of a memory's bytes that later work may race with: the last write and the reads since.
type history struct {
	uses       spans.Map[[]use]
	untilSweep int // additions until the next sweep
}

// conflict returns an earlier use that an access would race with, unless the two are ordered.
func (h *history) conflict(lo, hi int, writes bool, ordered func(use) bool) (use, bool) {
	for span := range h.uses.Within(lo, hi) {
		for _, u := range span.Value {
			if (writes || u.verb != verbRead) && !ordered(u) {
				return u, true
			}
		}
	}
	return use{}, false
}

func (h *history) add(lo, hi int, u use) {
	if u.verb == verbRead {
		h.uses.Update(lo, hi, u.addTo)
	} else {
		h.uses.Put(lo, hi, []use{u})
	}
	h.sweepIfDue()
}

// addAllocation records the allocation of a block. Unlike a write it is no work of its own, so it stands only for the
// earlier uses on its stream.
func (h *history) addAllocation(lo, hi int, u use) {
	h.uses.Update(lo, hi, func(uses []use) []use {
		replaced := func(old use) bool { return old.stream == u.stream || old.cannotRace() }
		return append(slices.DeleteFunc(slices.Clone(uses), replaced), u)
	})
	h.sweepIfDue()
}

// sweepIfDue forgets the uses that cannot race. Its cost is spread over as many additions as it leaves spans.
func (h *history) sweepIfDue() {
	const minInterval = 64
	if h.untilSweep--; h.untilSweep >= 0 {
		return
	}
	h.untilSweep = minInterval
	for _, span := range slices.Collect(h.uses.All()) {
		if slices.ContainsFunc(span.Value, func(u use) bool { return !u.cannotRace() }) {
			h.untilSweep++
		} else {
			h.uses.Delete(span.Lo, span.Hi)
		}
	}
}

// checkRaces judges work that is queued on s, or done by the host if s is nil, and remembers its uses.
func (g *GPU) checkRaces(s *stream, w work) {
	if !g.config.Races {
		return
	}
	reported := false // once is enough for the many rows of a pitched copy
	for i, o := range w.operands {
		if o.Size == 0 {
			continue
		}
		u := use{tick{stream: s}, o.verb(), w.site, g.lifetimeAt(w.views[i][0].region, int(o.Addr))}
		ordered := func(earlier use) bool { // incidental order is enough for a resource's housekeeping
			return earlier.precedes(s, u.lifetime) || earlier.before(s) && g.calledFrom(housekeeping, w.site)
		}
		if earlier, ok := w.views[i].conflict(o.writes, ordered); ok && !reported {
			reported = o.row
			g.report("race on %v:\n\t%v\n\tis not ordered after the %v", o.Range, u, earlier)
		}
		if s == nil {
			continue // it is complete before anything else is queued
		}
		u.tick = s.tick()
		for _, p := range w.views[i] {
			p.memory.history.add(p.offset, p.offset+p.length, u)
			p.uses = use{u.tick, u.verb, u.site, p.lifetime}.addTo(p.uses)
		}
	}
}

func (v view) conflict(writes bool, ordered func(use) bool) (use, bool) {
	for _, p := range v {
		if u, ok := p.memory.history.conflict(p.offset, p.offset+p.length, writes, ordered); ok {
			return u, true
		}
	}
	return use{}, false
}

// noteAllocation records an async allocation as work on s, which the uses on other streams must follow.
func (g *GPU) noteAllocation(r *region, s *stream) {
	if g.config.Races {
		s.ticks++
		r.memory.history.add(0, r.size, use{s.tick(), verbAllocate, r.site, r.lifetime})
	}
}

// A freedRegion remembers a region that has gone, so that a report of a use after free can name the free.
type freedRegion struct {
	lo, hi int
	site   site
}

// A freeLog lists the latest freed regions, oldest first. It is bounded, so that the simulator's memory stays flat.
type freeLog []freedRegion

func (log *freeLog) add(r freedRegion) {
	const maxLength = 1024
	*log = append((*log)[max(0, len(*log)-maxLength+1):], r)
}

// explain returns the end of a sentence about an address that is not allocated.
func (log *freeLog) explain(addr int) string {
	for _, r := range slices.Backward(*log) {
		if r.lo <= addr && addr < r.hi {
			return fmt.Sprintf(": freed%v, and then used", r.site)
		}
	}
	return ""
}
