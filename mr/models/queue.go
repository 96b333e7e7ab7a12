package models

// While any request waits, one goroutine serves the queue. It gives a turn to the model of the first request: it wakes
// and loads that model, and then answers every request that waits for it. The work belongs to no one request, so any of
// them can leave without failing the others.
//
// The pool's Wake, and the allocations of a load, put idle models to sleep through the device's reclaimer. If that is
// not enough, the turn tries again whenever a hold is released. New holds wait meanwhile, so each model does fall
// idle, and a refusal that no other model had a part in is final.
//
// Everything here needs the manager's lock, unless it says otherwise.

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/gpumr/gpumr/mr"
)

// A turn is the work for the requests of one model.
type turn struct {
	model  *Model
	cancel func() // called when no request waits for the model any more

	exclusive   bool // it began with a request that needs the other models idle
	shortOfRoom bool // the device has refused it
	admitting   bool // it is busy, and not known to need room, so models that are ready need not wait for it
}

// admitting reports whether a request for a model that is ready may pass the queue.
func (g *Manager) admitting() bool {
	return g.exclusiveHolds == 0 && (g.queue.Len() == 0 || g.turn != nil && g.turn.admitting)
}

func (g *Manager) enqueue(m *Model, exclusive bool) *waiter {
	w := &waiter{model: m, exclusive: exclusive, answered: make(chan struct{})}
	w.place = g.queue.PushBack(w)
	m.stats.Waiting++
	m.touch() // a model that is asked for is a poor one to put to sleep
	if !g.serving {
		g.serving = true
		go g.serve()
	}
	return w
}

// dequeue is for a waiter that has been given its hold or its error.
func (g *Manager) dequeue(w *waiter) {
	g.queue.Remove(w.place)
	close(w.answered)
	w.model.stats.Waiting--
	if t := g.turn; t != nil && t.model == w.model {
		// A turn that was to be exclusive starts afresh if nobody needs that any more.
		if w.model.stats.Waiting == 0 || t.exclusive && !w.model.preparing && !g.wantsExclusive(w.model) {
			t.cancel()
		}
	}
}

// wantsExclusive reports whether a request for m needs the other models idle.
func (g *Manager) wantsExclusive(m *Model) bool {
	for w := range g.waiters {
		if w.model == m && w.exclusive {
			return true
		}
	}
	return false
}

// waiters yields the waiters in order of arrival. The loop may dequeue the one that it is given.
func (g *Manager) waiters(yield func(*waiter) bool) {
	for place := g.queue.Front(); place != nil; {
		w := place.Value.(*waiter)
		if place = place.Next(); !yield(w) {
			return
		}
	}
}

func (g *Manager) admit(w *waiter) {
	w.hold = w.model.grant(w.exclusive)
	g.dequeue(w)
}

// admitReady lets those pass who would pass if they arrived now.
func (g *Manager) admitReady() {
	for w := range g.waiters {
		if w.model.ready() && !w.exclusive && g.admitting() {
			g.admit(w)
		}
	}
}

func (g *Manager) refuse(m *Model, err error) {
	for w := range g.waiters {
		if w.model == m {
			w.err = err
			g.dequeue(w)
		}
	}
}

// serve runs on a goroutine of its own until the queue is empty. It takes the lock itself.
func (g *Manager) serve() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.queue.Len() > 0 {
		g.takeTurn(g.queue.Front().Value.(*waiter).model)
	}
	g.serving = false
	g.broadcast()
}

func (g *Manager) takeTurn(m *Model) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	t := &turn{model: m, cancel: cancel, exclusive: g.wantsExclusive(m)}
	g.turn = t
	defer func() { g.turn = nil }()

	err := g.await(ctx, func() bool { return g.exclusiveHolds == 0 && !m.leaving && (!t.exclusive || !m.othersBusy()) })
	if err == nil && ctx.Err() == nil && !m.ready() {
		err = g.prepareWhenThereIsRoom(ctx, t)
	}
	switch {
	case ctx.Err() != nil: // whoever waits now came after the cancellation, and gets a turn of their own
	case err != nil:
		m.stats.Failures++
		g.refuse(m, err)
	default:
		for w := range g.waiters {
			if w.model == m && (t.exclusive || !w.exclusive) {
				g.admit(w)
			}
		}
	}
}

func (g *Manager) prepareWhenThereIsRoom(ctx context.Context, t *turn) error {
	m := t.model
	m.preparing = true
	m.noteEvent()
	defer func() {
		m.preparing = false
		m.noteEvent()
	}()
	for {
		before, releases := m.othersEvents(), g.releases
		err := g.prepare(ctx, t)
		t.admitting = false
		if !deviceIsFull(err) || !m.contendedSince(before) || ctx.Err() != nil {
			return err
		}
		t.shortOfRoom = true
		changed := func() bool { return g.releases != releases || m.othersEvents() != before || !m.othersBusy() }
		if err := g.await(ctx, changed); err != nil {
			return err
		}
	}
}

// prepare makes one attempt to wake and load the turn's model.
func (g *Manager) prepare(ctx context.Context, t *turn) (err error) {
	m := t.model
	letOthersPass := func() {
		t.admitting = !t.exclusive && !t.shortOfRoom
		g.admitReady()
	}
	if m.stats.Asleep {
		var fits, asleep bool
		if g.unlocked(func() { fits = g.hasRoomToWake(m) }); fits {
			letOthersPass()
		}
		g.unlocked(func() { err, asleep = m.memory.Wake(ctx), m.memory.Asleep() })
		if m.stats.Asleep = asleep; !asleep {
			m.stats.Wakes++
		}
		if err != nil {
			return fmt.Errorf("waking model %q: %w", m.name, err)
		}
		t.shortOfRoom = false
	}
	if !m.unloaded && !m.stats.Dropped {
		return nil
	}

	load := m.opts.Reload
	if m.unloaded {
		load = m.opts.Load
	}
	letOthersPass()
	outer := &hold{model: m} // a hold that the function took would wait for this very turn
	g.unlocked(func() { err = callSafely(context.WithValue(ctx, outerKey{g}, outer), load) })
	if outer.released = true; err != nil {
		return fmt.Errorf("loading model %q: %w", m.name, err)
	}
	m.unloaded, m.stats.Dropped = false, false
	m.stats.Loads++
	return nil
}

// hasRoomToWake reports whether the device has the free bytes already. The caller holds no lock.
func (g *Manager) hasRoomToWake(m *Model) bool {
	stats, _ := mr.StatsOf(m.memory)
	free, err := g.dev.FreeMemory()
	return err == nil && stats.Asleep <= free
}

// callSafely turns a panic into an error, since no caller could recover it, and so it does an end of the goroutine,
// which would stop the queue.
func callSafely(ctx context.Context, f func(context.Context) error) error {
	result := make(chan error, 1)
	go func() {
		err := errors.New("the function ended its goroutine")
		defer func() {
			if value := recover(); value != nil {
				err = fmt.Errorf("panic: %v\n%s", value, debug.Stack())
			}
			result <- err
		}()
		err = f(ctx)
	}()
	return <-result
}
