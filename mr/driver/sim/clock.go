package sim

// Order comes in two strengths. Explicit order is what the program asked for: its streams, its waits and its queries.
// It is the same on every run, and only it orders the uses of one block. Incidental order is what the library happened
// to see or do, such as a pool finding a free complete. That depends on timing, and orders only the reuse of memory.

import "slices"

// A tick stands for the first n pieces of a stream's work. Its field explicit counts those in explicit order.
type tick struct {
	stream      *stream
	n, explicit int
}

// A hostProgress counts the pieces of a stream's work that the host has seen complete, and those that the program has
// explicitly waited for.
type hostProgress struct {
	seen, awaited int
	epoch         int // GPU.epoch when seen was last updated
}

// explicitlySeen returns how many pieces of s's work the program has waited for. A wait for a whole device covers all
// that was seen before it, since mr no longer waits for a closed stream whose work it has seen complete.
func (s *stream) explicitlySeen() int {
	if s.epoch < *s.physical.epoch {
		return s.seen
	}
	return s.awaited
}

// knownToHost reports whether the host already knows all that the tick says, so that clocks can drop the tick.
func (t tick) knownToHost() bool {
	return t.n <= t.stream.seen && t.explicit <= t.stream.explicitlySeen()
}

// before reports whether the work is complete before anything that is queued on s from now on. Nil is the host.
func (t tick) before(s *stream) bool {
	return t.n <= t.stream.seen || t.needsNoWait(s) || s != nil && t.n <= s.after.of(t.stream).n
}

// explicitlyBefore is like before, but counts only explicit order.
func (t tick) explicitlyBefore(s *stream) bool {
	return t.n <= t.stream.explicitlySeen() || t.needsNoWait(s) || s != nil && t.n <= s.after.of(t.stream).explicit
}

// needsNoWait reports whether the work is on s itself, or on a lost device, which runs no more of it.
func (t tick) needsNoWait(s *stream) bool { return t.stream == s || t.stream.physical.lossFault != nil }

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

// covers reports whether the tick's work is part of the clock's.
func (c clock) covers(t tick) bool { return t.n <= c.of(t.stream).n }

func (c clock) join(other clock) clock {
	if other.knownToHost() {
		return c
	}
	joined := slices.DeleteFunc(append(make(clock, 0, len(c)+len(other)), c...), tick.knownToHost)
	for _, t := range other {
		switch i := slices.IndexFunc(joined, func(j tick) bool { return j.stream == t.stream }); {
		case i >= 0:
			joined[i].n, joined[i].explicit = max(joined[i].n, t.n), max(joined[i].explicit, t.explicit)
		case !t.knownToHost():
			joined = append(joined, t)
		}
	}
	return joined
}

// incidental returns a clock of the same work, with none of it in explicit order.
func (c clock) incidental() clock {
	c = slices.Clone(c)
	for i := range c {
		c[i].explicit = 0
	}
	return c
}

func (c clock) knownToHost() bool {
	return !slices.ContainsFunc(c, func(t tick) bool { return !t.knownToHost() })
}

// before reports whether all the work is complete before anything that is queued on s from now on.
func (c clock) before(s *stream) bool {
	return !slices.ContainsFunc(c, func(t tick) bool { return !t.before(s) })
}

// observeWork notes that the host has seen some work complete. If explicit is set, the program asked.
func (g *GPU) observeWork(c clock, explicit bool) {
	for _, t := range c {
		s := t.stream
		s.hostProgress = hostProgress{max(s.seen, t.n), s.explicitlySeen(), *s.physical.epoch}
		if explicit {
			s.awaited = max(s.awaited, t.explicit)
		}
		g.settleAwaited(s)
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
