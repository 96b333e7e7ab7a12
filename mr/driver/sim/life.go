package sim

// A life is one block's time with one owner. Uses in the same life need firm order between them.
// Nil stands for memory that a pool hands out unwatched, where a use may as well be the next owner's.
type life struct {
	ended   bool
	covered clock // uses that the block's buffer has seen complete
}

// newLife returns the life of a block that is being allocated at a site.
func (g *GPU) newLife(at site) *life {
	if !g.config.Races || g.within(carver, at) {
		return nil
	}
	return new(life)
}

// lifeAt returns the life of the innermost block that holds an address of r.
func (g *GPU) lifeAt(r *region, addr int) *life {
	span, _ := g.watched.At(addr)
	if len(span.Value) == 0 {
		return r.life
	}
	if b := span.Value[len(span.Value)-1]; b.freed == nil {
		return b.life
	}
	return nil
}

func (l *life) end() {
	if l != nil {
		l.ended, l.covered = true, nil
	}
}

func (l *life) cover(c clock) {
	if l != nil {
		l.covered = l.covered.join(c)
	}
}

// precedes reports whether u is ordered before a use in a life, on s. Nil is the host.
func (u use) precedes(s *stream, in *life) bool {
	if in != nil && u.life == in {
		return u.firmlyBefore(s)
	}
	return u.before(s)
}

// precedesFree reports whether u is ordered before the end of a life, on s. A resource frees by what it has seen.
func (g *GPU) precedesFree(u use, s *stream, of *life) bool {
	return u.precedes(s, of) || u.before(s) && (u.n <= of.covered.of(u.stream).n || g.within(resource, callers()))
}

// spent reports whether nothing can race with u any more.
func (u use) spent() bool {
	return u.before(nil) && (u.life == nil || u.life.ended || u.firmlyBefore(nil))
}
