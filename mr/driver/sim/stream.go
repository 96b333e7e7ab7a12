package sim

import (
	"fmt"
	"maps"
	"time"

	"github.com/gpumr/gpumr/mr/driver"
)

// A stream is a queue of steps. It has a goroutine only while a step runs: one that waits is just on a marker's list.
type stream struct {
	origin
	handle  driver.Stream
	queue   []step
	capture *capture // the capture that the stream is in, or nil

	ticks int // pieces of work queued so far
	hostProgress
	after clock // what its next work comes after, on other streams
}

// A step waits for a marker, runs work, or reaches a marker. Exactly one of await, run and reach is set.
type step struct {
	await *marker
	run   func() // called without the lock
	drop  func() // if set, called with the lock in place of run, on a lost device
	reach *marker
}

// A marker is a point in a stream's queue, such as an event's record. Once reached, it stays reached.
type marker struct {
	physical *physicalDevice
	clock    clock // the work that is complete by then
	reached  bool
	when     time.Time // if it is timed
	timed    bool
	explicit bool // the program is waiting for its notice
	waiters  []*stream
	notice   chan struct{} // closed when it is reached, or its device is lost
}

func (s *stream) String() string {
	if s == nil {
		return "the host"
	}
	return fmt.Sprintf("stream %#x", s.handle)
}

func (g *GPU) push(s *stream, st step) {
	if s.queue = append(s.queue, st); len(s.queue) == 1 {
		g.busy[s] = struct{}{}
		g.advance(s)
	}
}

// advance takes steps until one has to wait or to run.
func (g *GPU) advance(s *stream) {
	for ; len(s.queue) > 0; s.pop() {
		switch st := s.queue[0]; {
		case st.run != nil && s.physical.lossFault != nil: // a lost device drops its queued work
			if st.drop != nil {
				st.drop()
			}
		case st.run != nil:
			go g.run(s, st.run)
			return
		case st.reach != nil:
			g.reach(st.reach)
		case !st.await.reached:
			st.await.waiters = append(st.await.waiters, s)
			return
		}
	}
	delete(g.busy, s)
}

func (s *stream) pop() {
	s.queue[0] = step{}
	s.queue = s.queue[1:]
}

func (g *GPU) run(s *stream, work func()) {
	// Deferred, since a kernel may end its goroutine, as a failed test assertion does.
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		s.pop()
		g.advance(s)
	}()
	work()
}

// alreadyReached serves every idle stream that has no clock to carry, so that a record there allocates nothing.
var alreadyReached = &marker{reached: true}

// mark returns a marker behind the work queued on s.
func (g *GPU) mark(s *stream, timed bool) *marker {
	if len(s.queue) == 0 && !timed && !g.config.Races {
		return alreadyReached
	}
	m := &marker{physical: s.physical, clock: g.now(s), timed: timed}
	if len(s.queue) == 0 {
		g.reach(m)
	} else {
		g.push(s, step{reach: m})
	}
	return m
}

func (g *GPU) reach(m *marker) {
	if m.reached = true; m.timed {
		m.when = time.Now()
	}
	if m.notice != nil {
		g.observe(m, m.explicit)
		g.notify(m)
	}
	waiters := m.waiters
	m.waiters = nil
	for _, s := range waiters {
		g.advance(s)
	}
}

// await holds later work on s until m is reached.
func (g *GPU) await(s *stream, m *marker, explicit bool) {
	if explicit {
		s.after = s.after.join(m.clock)
	} else {
		s.after = s.after.join(m.clock.incidental())
	}
	if !m.reached {
		g.push(s, step{await: m})
	}
}

var alreadyClosed = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// notice returns a channel that is closed when the host learns that m is reached.
func (g *GPU) notice(m *marker, explicit bool) <-chan struct{} {
	if m.reached {
		g.observe(m, explicit)
		return alreadyClosed
	}
	m.explicit = m.explicit || explicit
	if m.notice == nil {
		m.notice = make(chan struct{})
		g.notices[m] = struct{}{}
	}
	return m.notice
}

func (g *GPU) notify(m *marker) {
	close(m.notice)
	m.notice = nil
	delete(g.notices, m)
}

// observe notes that the host has seen m reached, explicitly if the program asked. Async pools trim themselves then.
func (g *GPU) observe(m *marker, explicit bool) {
	g.observeWork(m.clock, explicit)
	for p := range g.pools.all() {
		p.trim(p.keep)
	}
}

// drain waits, without the lock, for the work queued on a device so far.
func (g *GPU) drain(pd *physicalDevice) {
	streams := map[*stream]struct{}{pd.defaultStream: {}}
	maps.Copy(streams, g.busy) // destroyed ones too
	for s := range g.streams.all() {
		streams[s] = struct{}{}
	}
	var notices []<-chan struct{}
	for s := range streams {
		if s.physical == pd {
			notices = append(notices, g.notice(g.mark(s, false), false))
		}
	}
	call, destroyedWork := g.call, pd.destroyedWork
	g.mu.Unlock()
	for _, notice := range notices {
		<-notice
	}
	g.mu.Lock()
	g.call = call
	g.observeWork(destroyedWork, false)
}

// Hold queues work on a stream that runs until release is called, which may be done more than once.
// Handle 0 means the default stream of device 0.
//
// Where managed memory is exclusive, a hold bars the CPU from all that the stream could use, as a kernel does. The CPU
// then reads junk there, and a write is reported when the hold ends. Each such hold copies that memory.
func (g *GPU) Hold(handle driver.Stream) (release func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	s, err := g.anyStream(handle)
	if err != nil {
		return func() {} // Err has it
	}
	gate := new(marker)
	g.holds[gate] = s
	g.eachExclusive(g.hideIfBarred)
	s.ticks++
	g.push(s, step{await: gate})
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.release(gate)
	}
}

// ReleaseAll ends every hold, so that a test that has failed can clean up.
func (g *GPU) ReleaseAll() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for gate := range g.holds {
		g.release(gate)
	}
}

func (g *GPU) release(gate *marker) {
	delete(g.holds, gate)
	g.eachExclusive(g.hideIfBarred)
	g.reach(gate)
}

// anyStream returns a stream of any device, for work that comes through no driver call.
func (g *GPU) anyStream(h driver.Stream) (*stream, error) {
	g.call = AnyCall
	if h == 0 && len(g.devices) > 0 {
		return g.devices[0].defaultStream, nil
	}
	return g.streams.get(g, nil, h)
}

func (d *device) stream(h driver.Stream) (*stream, error) {
	if h == 0 {
		return d.physical.defaultStream, nil
	}
	return d.gpu.streams.get(d.gpu, d.physical, h)
}

// onStream serves a call that names a stream of this device.
func (d *device) onStream(c Call, size int, h driver.Stream, serve func(*stream) error) error {
	return d.serve(c, size, func() error {
		s, err := d.stream(h)
		if err != nil {
			return err
		}
		return serve(s)
	})
}

func (d *device) NewStream(int) (driver.Stream, error) {
	return serveValue(d, CallNewStream, 0, func() (driver.Stream, error) {
		s := &stream{origin: d.origin()}
		s.handle = d.gpu.streams.add(s)
		return s.handle, nil
	})
}

func (d *device) DestroyStream(h driver.Stream) error {
	return d.onStream(CallDestroyStream, 0, h, func(s *stream) error {
		if h == 0 {
			return d.gpu.misuse(nil, "the default stream cannot be destroyed")
		}
		if c := s.capture; c != nil && c.origin == s {
			c.end()
		}
		if d.gpu.config.FreeWaits {
			d.physical.destroyedWork = d.physical.destroyedWork.join(d.gpu.now(s))
		}
		d.gpu.detachFrom(s)
		s.after = nil // or a line of dead streams would keep each other alive
		d.gpu.streams.remove(h)
		return nil
	})
}

func (d *device) CheckStream(h driver.Stream) error {
	const legacy, perThread = 1, 2 // CUDA's special handles
	return d.serve(CallCheckStream, 0, func() error {
		g := d.gpu
		switch s := g.streams.lookup(h); {
		case h == 0:
		case h == legacy || h == perThread:
			return g.refuse(driver.ErrUnsupported, "stream %d is a special handle", h)
		case s == nil || s.physical != d.physical:
			return g.refuse(driver.ErrWrongDevice, "%#x is no stream of device %d", h, d.physical.info.Ordinal)
		}
		return nil
	})
}
