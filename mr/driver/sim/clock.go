package sim

// Order comes in two strengths. Firm order is what the program asked for: its streams, its waits and its queries. It is
// the same on every run, and alone orders the uses of one block. The rest is what the library happened to see or do,
// such as a pool finding a free complete. That depends on timing, and orders only the reuse of memory.

import "slices"

// A tick is a stream's work up to and including its nth piece, of which so many are firmly ordered.
type tick struct {
	stream  *stream
	n, firm int
}

// A sighting is how much of a stream's work the host knows to be complete.
type sighting struct {
	seen, awaited int
	epoch         int // when seen last grew
}

// firmlySeen counts all that was seen before a wait for a whole device, which mr owes to streams that it has forgotten.
func (s *stream) firmlySeen() int {
	if s.epoch < *s.chip.epoch {
		return s.seen
	}
	return s.awaited
}

// spent reports whether the host knows all that the tick says.
func (t tick) spent() bool { return t.n <= t.stream.seen && t.firm <= t.stream.firmlySeen() }

// before reports whether the work is complete before anything that is queued on s from now on. Nil is the host.
func (t tick) before(s *stream) bool {
	return t.n <= t.stream.seen || t.stream == s || s != nil && t.n <= s.after.of(t.stream).n
}

// firmlyBefore is before, by firm order alone.
func (t tick) firmlyBefore(s *stream) bool {
	return t.n <= t.stream.firmlySeen() || t.stream == s || s != nil && t.n <= s.after.of(t.stream).firm
}

// A clock is a vector clock, with at most one tick for each stream. It never changes once made.
//
// What the host knows comes before all that it queues later, on any stream. So clocks leave that out, and stay as
// small as the work that nobody has waited for, however many streams come and go.
type clock []tick

func (c clock) of(s *stream) tick {
	for _, t := range c {
		if t.stream == s {
			return t
		}
	}
	return tick{}
}

func (c clock) join(other clock) clock {
	if other.spent() {
		return c
	}
	joined := slices.DeleteFunc(append(make(clock, 0, len(c)+len(other)), c...), tick.spent)
	for _, t := range other {
		switch i := slices.IndexFunc(joined, func(j tick) bool { return j.stream == t.stream }); {
		case i >= 0:
			joined[i].n, joined[i].firm = max(joined[i].n, t.n), max(joined[i].firm, t.firm)
		case !t.spent():
			joined = append(joined, t)
		}
	}
	return joined
}

// loose returns the same work, with none of it firmly ordered.
func (c clock) loose() clock {
	c = slices.Clone(c)
	for i := range c {
		c[i].firm = 0
	}
	return c
}

func (c clock) spent() bool { return !slices.ContainsFunc(c, func(t tick) bool { return !t.spent() }) }

// before reports whether all the work is complete before anything that is queued on s from now on.
func (c clock) before(s *stream) bool {
	return !slices.ContainsFunc(c, func(t tick) bool { return !t.before(s) })
}

// observe notes that the host has seen the work complete, and whether the program asked.
func (c clock) observe(asked bool) {
	for _, t := range c {
		s := t.stream
		s.sighting = sighting{max(s.seen, t.n), s.firmlySeen(), *s.chip.epoch}
		if asked {
			s.awaited = max(s.awaited, t.firm)
		}
	}
}

func (s *stream) tick() tick { return tick{s, s.ticks, s.ticks} }

// now returns all that comes before the next work on s, if races are being detected.
func (g *GPU) now(s *stream) clock {
	if !g.config.Races {
		return nil
	}
	return s.after.join(clock{s.tick()})
}
