package sim

// A tenure is one block's time with one owner. Uses in the same tenure need firm order between them.
// Nil stands for memory that a pool hands out unwatched, where a use may as well be the next owner's.
type tenure struct {
	ended   bool
	covered clock // the declared uses of the block, which its free follows by itself
}

// newTenure returns the tenure of a block that is being allocated at a site. What a resource allocates in its
// housekeeping has none, since the resource will hand it out in parts.
func (g *GPU) newTenure(at site) *tenure {
	if !g.config.Races || g.within(housekeeping, at) {
		return nil
	}
	return new(tenure)
}

// tenureAt returns the tenure of the innermost block that holds an address of r.
func (g *GPU) tenureAt(r *region, addr int) *tenure {
	span, _ := g.watched.At(addr)
	if len(span.Value) == 0 {
		return r.tenure
	}
	if b := span.Value[len(span.Value)-1]; b.freed == nil {
		return b.tenure
	}
	return nil
}

func (t *tenure) end() {
	if t != nil {
		t.ended, t.covered = true, nil
	}
}

// precedes reports whether u is ordered before a use in a tenure, on s. Nil is the host.
func (u use) precedes(s *stream, in *tenure) bool {
	if in != nil && u.tenure == in {
		return u.firmlyBefore(s)
	}
	return u.before(s)
}

// precedesFree reports whether u is ordered before the end of a tenure, on s. A resource frees by what it has seen.
func (g *GPU) precedesFree(u use, s *stream, of *tenure) bool {
	return u.precedes(s, of) || u.before(s) && (u.n <= of.covered.of(u.stream).n || g.within(housekeeping, callers()))
}

// spent reports whether nothing can race with u any more.
func (u use) spent() bool {
	return u.before(nil) && (u.tenure == nil || u.tenure.ended || u.firmlyBefore(nil))
}
