package sim

import (
	"maps"
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
)

// A capture gathers work in the order of the calls, which is an order that a graph may run it in.
type capture struct {
	origin  *stream
	works   []work
	ticks   []tick               // for each piece of work, its stream and its number in that stream's progress
	after   map[*stream]progress // for each stream in it, what its next work comes after
	invalid error
}

// A progress counts the captured work of each stream.
type progress map[*stream]int

// A capturePoint is what an event recorded in a capture stands for.
type capturePoint struct {
	capture *capture
	after   progress
}

type graph struct {
	origin
	works []work
}

func (c *capture) point(s *stream) *capturePoint { return &capturePoint{c, maps.Clone(c.after[s])} }

func (c *capture) addStream(s *stream) {
	s.capture, c.after[s] = c, progress{}
}

func (c *capture) end() {
	for s := range c.after {
		s.capture = nil
	}
	c.after = nil
}

// invalidate reports a call that a capture forbids as misuse, and marks the capture as invalid.
func (g *GPU) invalidate(c *capture, format string, args ...any) error {
	c.invalid = g.misuse(driver.ErrCapturing, format, args...)
	return c.invalid
}

func (g *GPU) record(s *stream, works ...work) error {
	c := s.capture
	if c.invalid != nil {
		return g.refuse(driver.ErrCapturing, "the capture is spoilt: %v", c.invalid)
	}
	c.after[s][s]++
	for _, w := range works {
		if g.config.Races && len(c.after) > 1 {
			g.checkBranches(s, w)
		}
		c.works, c.ticks = append(c.works, w), append(c.ticks, tick{stream: s, n: c.after[s][s]})
	}
	return nil
}

// checkBranches reports a race within a capture, which a launch would hide by running its work in one line.
func (g *GPU) checkBranches(s *stream, w work) {
	c := s.capture
	for i, earlier := range c.works {
		t := c.ticks[i]
		if t.n <= c.after[s][t.stream] {
			continue
		}
		for _, o := range w.operands {
			if slices.ContainsFunc(earlier.operands, o.conflicts) {
				g.report("race on %v:\n\twork captured on %v%v\n\tis not ordered after that on %v%v",
					o.Range, s, w.site, t.stream, earlier.site)
				return
			}
		}
	}
}

// joinCapture makes s wait for a point in a capture, which adds s to that capture.
func (g *GPU) joinCapture(s *stream, p *capturePoint) error {
	c := p.capture
	switch {
	case c.after == nil:
		return g.misuse(driver.ErrCapturing, "the event was recorded in a capture that has ended")
	case s.capture == nil:
		c.addStream(s)
	case s.capture != c:
		c.invalid = g.invalidate(s.capture, "%v is in another capture than the event", s)
		return c.invalid
	}
	for other, n := range p.after {
		c.after[s][other] = max(c.after[s][other], n)
	}
	return nil
}

func (d *device) BeginCapture(on driver.Stream) error {
	return d.onStream(CallBeginCapture, 0, on, func(s *stream) error {
		switch {
		case on == 0:
			return d.gpu.refuse(driver.ErrUnsupported, "the default stream cannot be captured")
		case s.capture != nil:
			return d.gpu.misuse(driver.ErrCapturing, "%v is already capturing", s)
		}
		(&capture{origin: s, after: map[*stream]progress{}}).addStream(s)
		return nil
	})
}

func (d *device) EndCapture(on driver.Stream) (h driver.Graph, err error) {
	g := d.gpu
	defer func() { // however the call ends
		g.mu.Lock()
		defer g.mu.Unlock()
		if s := g.streams.lookup(on); s != nil && s.capture != nil && s.capture.origin == s {
			s.capture.end()
		}
	}()
	err = d.onStream(CallEndCapture, 0, on, func(s *stream) error {
		c := s.capture
		switch {
		case c == nil || c.origin != s:
			return g.misuse(nil, "%v began no capture", s)
		case c.invalid != nil:
			return g.refuse(nil, "the capture is spoilt: %v", c.invalid)
		}
		for other, after := range c.after {
			if c.after[s][other] < after[other] {
				return g.refuse(nil, "%v has captured work that %v has not waited for", other, s)
			}
		}
		h = g.graphs.add(&graph{d.origin(), c.works})
		return nil
	})
	return h, err
}

func (d *device) Capturing(on driver.Stream) (capturing bool, err error) {
	err = d.onStream(CallCapturing, 0, on, func(s *stream) error {
		capturing = s.capture != nil
		return nil
	})
	return capturing, err
}

func (d *device) Launch(h driver.Graph, on driver.Stream) error {
	return d.onStream(CallLaunch, 0, on, func(s *stream) error {
		g := d.gpu
		gr, err := g.graphs.get(g, d.physical, h)
		if err != nil {
			return err
		}
		if s.capture != nil {
			return g.record(s, gr.works...)
		}
		works := make([]work, len(gr.works))
		for i, captured := range gr.works {
			if works[i], err = g.prepare(captured.operands, captured.run); err != nil {
				return err
			}
			if err := g.checkAttachments(s, works[i]); err != nil {
				return err
			}
			if !slices.EqualFunc(works[i].views, captured.views, sameMemory) {
				return g.misuse(driver.ErrInvalidPointer, "memory of the work captured%v has been freed or moved",
					captured.site.orElse(" earlier"))
			}
		}
		strays := g.checkGraphBlocks(gr.works)
		for _, w := range works {
			w.strays = strays
			g.enqueue(s, w)
		}
		return nil
	})
}

// sameMemory reports whether a graph may use a view in place of the one that it captured. A graph holds addresses, so
// any pages may be mapped there by now. Any other allocation must be the very one that was captured.
func sameMemory(a, b view) bool {
	if len(a) > 0 && a[0].source == fromMap && b[0].source == fromMap {
		return true
	}
	return slices.EqualFunc(a, b, func(p, q piece) bool { return p.memory == q.memory })
}

func (d *device) DestroyGraph(h driver.Graph) error {
	return onObject(d, CallDestroyGraph, 0, &d.gpu.graphs, h, func(*graph) error {
		d.gpu.graphs.remove(h)
		return nil
	})
}
