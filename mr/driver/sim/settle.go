package sim

// A use of host memory settles when the program has waited for it, or when it is complete and its block is freed.
// The uses are listed by stream and by lifetime, so that neither event costs more when many others are unsettled.

import "slices"

// hostUses lists uses in the order of their arrival. It may still have some that have settled.
type hostUses []*hostUse

func (l *hostUses) add(u *hostUse) {
	if len(*l) == cap(*l) { // the room that this leaves pays for the next time
		*l = slices.DeleteFunc(*l, func(old *hostUse) bool { return old.settled })
		*l = slices.Grow(*l, len(*l))
	}
	*l = append(*l, u)
}

// takeWhile removes and returns the leading uses that have settled or are wanted.
func (l *hostUses) takeWhile(wanted func(*hostUse) bool) hostUses {
	n := 0
	for n < len(*l) && ((*l)[n].settled || wanted((*l)[n])) {
		n++
	}
	taken := (*l)[:n:n]
	*l = (*l)[n:]
	return taken
}

// streamUses are the unsettled uses of one stream. The host has seen the idle ones complete.
type streamUses struct {
	running, idle hostUses
	count         int
}

func (g *GPU) noteUnsettled(u *hostUse) {
	uses := g.unsettled[u.stream]
	if uses == nil {
		uses = new(streamUses)
		g.unsettled[u.stream] = uses
	}
	uses.running.add(u)
	uses.count++
}

// settleAwaited settles the uses on s that the program has waited for, and those of freed blocks that are complete.
func (g *GPU) settleAwaited(s *stream) {
	uses := g.unsettled[s]
	if uses == nil {
		return
	}
	due := uses.idle.takeWhile((*hostUse).cannotRace)
	for _, u := range uses.running.takeWhile(func(u *hostUse) bool { return u.before(nil) }) {
		if u.cannotRace() {
			due = append(due, u)
		} else {
			uses.idle.add(u)
			u.lifetime.idle.add(u)
		}
	}
	g.settle(due)
}

// settleIdle settles the complete uses of a block whose lifetime has ended.
func (g *GPU) settleIdle(l *lifetime) {
	g.settle(l.idle)
	l.idle = nil
}

// settleWithin settles the finished uses that are in the way of a driver call that reads p, or else writes or frees it.
// A missing wait for one of those is reported as such.
func (g *GPU) settleWithin(p piece, writes bool) {
	if p.memory.shadow == nil {
		return
	}
	lo, hi := p.bounds()
	for part := range p.memory.shadow.uses.Within(lo, hi) {
		if writes || part.Value.stores > 0 {
			g.settleIf(func(u *hostUse) bool {
				usedLo, usedHi := u.piece.bounds()
				return u.finished && (writes || u.stores) && u.piece.memory == p.memory && usedLo < hi && lo < usedHi
			})
			return
		}
	}
}

// blockAround widens a piece to the innermost block that it starts in, or else to its region.
func (g *GPU) blockAround(p piece) piece {
	if b := g.innermostBlockAt(p.base + p.offset); b != nil {
		return piece{region: p.region, offset: int(b.Addr) - p.base, length: b.Size}
	}
	return piece{region: p.region, length: p.size}
}

// settleLost settles every use on a device that is being lost. No wait for those can succeed, nor is one needed.
func (g *GPU) settleLost(pd *physicalDevice) {
	g.settleIf(func(u *hostUse) bool { return u.stream.physical == pd })
}

func (g *GPU) settleIf(wanted func(*hostUse) bool) {
	var due hostUses
	for _, uses := range g.unsettled {
		for _, u := range slices.Concat(uses.idle, uses.running) {
			if wanted(u) {
				due = append(due, u)
			}
		}
	}
	g.settle(due)
}

func (g *GPU) settle(due hostUses) {
	compared := map[piece]bool{} // a thousand kernels on one large buffer then cost one comparison
	for _, u := range due {
		if u.settled {
			continue
		}
		if u.checked && !compared[u.piece] {
			compared[u.piece] = true
			g.checkUnchanged(u)
		}
		u.release()
		u.settled = true
		uses := g.unsettled[u.stream]
		if uses.count--; uses.count == 0 {
			delete(g.unsettled, u.stream)
		}
	}
}
