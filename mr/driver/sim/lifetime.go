package sim

// A lifetime lasts from the allocation of one block to its free. Uses in the same lifetime need explicit order between
// them. Nil stands for memory that a pool hands out unwatched, where a use may as well belong to the next block.
type lifetime struct {
	ended        bool
	declaredUses clock    // the work that the block's free follows by itself
	idle         hostUses // those that are complete, and settle when it ends
}

// newLifetime returns the lifetime of a block that is being allocated at a site. What a resource allocates in its
// housekeeping has none, since the resource will hand it out in parts.
func (g *GPU) newLifetime(at site) *lifetime {
	if !g.config.Races || g.calledFrom(housekeeping, at) {
		return nil
	}
	return new(lifetime)
}

// lifetimeAt returns the lifetime of the innermost block that holds an address of r.
func (g *GPU) lifetimeAt(r *region, addr int) *lifetime {
	switch b := g.innermostBlockAt(addr); {
	case b == nil:
		return r.lifetime
	case b.freed == nil:
		return b.lifetime
	}
	return nil
}

func (g *GPU) endLifetime(l *lifetime) {
	if l != nil {
		l.ended, l.declaredUses = true, nil
		g.settleIdle(l)
	}
}

// precedes reports whether u is ordered before a use on s in the given lifetime. A nil stream is the host.
func (u use) precedes(s *stream, in *lifetime) bool {
	if in != nil && u.lifetime == in {
		return u.explicitlyBefore(s)
	}
	return u.before(s)
}

// declares reports whether u is among the work that the block's free follows by itself.
func (l *lifetime) declares(u use) bool { return l != nil && l.declaredUses.covers(u.tick) }

// precedesFree reports whether u is ordered before a free on s that ends a lifetime. Incidental order is enough for a
// declared use, and for a free in a resource's housekeeping.
func (g *GPU) precedesFree(u use, s *stream, of *lifetime) bool {
	return u.precedes(s, of) || u.before(s) && (of.declares(u) || g.calledFrom(housekeeping, callers()))
}

// cannotRace reports whether u is ordered before all possible later work, so that it can be forgotten.
func (u use) cannotRace() bool {
	return u.before(nil) && (u.lifetime == nil || u.lifetime.ended || u.explicitlyBefore(nil))
}
