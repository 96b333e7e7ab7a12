package sim

import "slices"

// A tick is a stream's work up to and including its nth piece.
type tick struct {
	stream *stream
	n      int
}

func (t tick) observed() bool { return t.n <= t.stream.observed }

// before reports whether the work is complete before anything that is queued on s from now on. Nil is the host.
func (t tick) before(s *stream) bool {
	if t.observed() || t.stream == s {
		return true
	}
	return s != nil && slices.ContainsFunc(s.after, func(a tick) bool { return a.stream == t.stream && a.n >= t.n })
}

// A clock is a vector clock, with at most one tick for each stream. It never changes once made.
//
// What the host has observed comes before all that it queues later, on any stream. So clocks leave that out, and
// stay as small as the work in flight however many streams come and go.
type clock []tick

func (c clock) join(other clock) clock {
	if len(other) == 0 {
		return c
	}
	joined := slices.DeleteFunc(slices.Clone(c), tick.observed)
	for _, t := range other {
		switch i := slices.IndexFunc(joined, func(j tick) bool { return j.stream == t.stream }); {
		case i >= 0:
			joined[i].n = max(joined[i].n, t.n)
		case !t.observed():
			joined = append(joined, t)
		}
	}
	return joined
}

// before reports whether all the work is complete before anything that is queued on s from now on.
func (c clock) before(s *stream) bool {
	return !slices.ContainsFunc(c, func(t tick) bool { return !t.before(s) })
}

func (c clock) observe() {
	for _, t := range c {
		t.stream.observed = max(t.stream.observed, t.n)
	}
}

// now returns all that comes before the next work on s, if races are being detected.
func (g *GPU) now(s *stream) clock {
	if !g.config.Races {
		return nil
	}
	return s.after.join(clock{{s, s.ticks}})
}
