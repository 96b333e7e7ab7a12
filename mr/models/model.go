package models

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/mr"
)

// A Model is one of a [Manager]'s models.
type Model struct {
	manager *Manager
	name    string
	memory  Memory
	opts    Options

	// The manager's lock guards the fields below.
	stats     Stats // its Asleep, Dropped, Holds and Waiting are the model's state too
	unloaded  bool  // Load has yet to succeed
	preparing bool  // it is being woken or loaded
	leaving   bool  // it is being put to sleep
	giving    int   // the bytes that it had when that began
	removed   bool
	lastUse   uint64
	events    uint64 // counts the times that its share of the device may have changed hands
}

// Stats is a consistent copy of a model's figures.
type Stats struct {
	Asleep  bool
	Dropped bool // the contents are lost, and Reload has yet to succeed
	Holds   int  // holds that have not been released
	Waiting int  // requests that wait for a hold

	Granted  int // holds so far
	Sleeps   int // times that it went to sleep
	Wakes    int // times that it woke
	Loads    int // calls of Load and Reload that succeeded
	Retries  int // times that [Model.Do] ran its function again
	Failures int // sleeps that failed, and wakes or loads whose failure went to a request
}

// Name returns the name that the model was added under.
func (m *Model) Name() string { return m.name }

// Stats returns the model's figures.
func (m *Model) Stats() Stats {
	m.manager.mu.Lock()
	defer m.manager.mu.Unlock()
	return m.stats
}

// Hold wakes and loads the model if need be, and keeps it awake until release is called, which is repeatable. Work may
// still be queued then, since a sleep waits for it.
//
// Requests that must wait are served in order of arrival, or until their ctx ends, except that all who wait for one
// model are served together. While a request waits for room, later ones for any model that may sleep wait behind it. If
// the model does not fit even with those asleep, the error matches [mr.ErrOutOfMemory].
//
// As with a read lock, a caller that has a hold must not wait for a second one. See [Model.Do] for a way to nest them.
func (m *Model) Hold(ctx context.Context) (release func(), err error) {
	h, err := m.acquire(ctx, false)
	if err != nil {
		return nil, err
	}
	return h.release, nil
}

// Do runs f under a hold, and returns its error.
//
// An allocation does not wait for another model's holds to end, since two that did would wait for each other. So if f
// finds the device full while another model is in use, Do releases the hold, waits for a turn in which no other model
// is held, and runs f once more. Before it fails, f must free what it has allocated.
//
// A hold that is taken with f's context never waits: it fails unless its model is awake and loaded.
func (m *Model) Do(ctx context.Context, f func(ctx context.Context) error) error {
	if f == nil {
		return errors.New("the function is nil")
	}
	retry, err := m.attempt(ctx, f, false)
	if retry {
		_, err = m.attempt(ctx, f, true)
	}
	return err
}

// attempt runs f under a hold, and reports whether it failed for want of room that other models could give.
func (m *Model) attempt(ctx context.Context, f func(context.Context) error, exclusive bool) (retry bool, err error) {
	h, err := m.acquire(ctx, exclusive)
	if err != nil {
		return false, err
	}
	defer h.release()
	if err = f(context.WithValue(ctx, outerKey{m.manager}, h)); !deviceIsFull(err) {
		return false, err
	}
	m.manager.mu.Lock()
	defer m.manager.mu.Unlock()
	return !h.nested && m.contendedSince(h.othersEvents), err
}

// Remove takes the model out of its manager. Requests that wait, and later ones, fail with [mr.ErrClosed]. Remove
// returns once the holds have been released and the manager has stopped using the model's memory, which stays awake or
// asleep for its owner to close. [Stats] says whether its contents are lost. If ctx ends first, call Remove again.
func (m *Model) Remove(ctx context.Context) error {
	g := m.manager
	g.mu.Lock()
	defer g.mu.Unlock()
	m.shut()
	if err := g.await(ctx, func() bool { return !m.busy() }); err != nil {
		return fmt.Errorf("removing model %q: %w", m.name, err)
	}
	g.models = slices.DeleteFunc(g.models, func(other *Model) bool { return other == m })
	return nil
}

// deviceIsFull reports whether err is a refusal that more free memory on the device would have prevented.
func deviceIsFull(err error) bool {
	r, ok := errors.AsType[*mr.OutOfMemoryError](err)
	return ok && (r.Layer == "device" || r.OthersCouldHelp)
}

func (m *Model) maySleep() bool { return m.opts.Backup != nil || m.opts.Reload != nil }

func (m *Model) errRemoved() error { return fmt.Errorf("model %q is %w", m.name, mr.ErrClosed) }

// The methods from here on need the manager's lock.

// shut refuses the requests that wait for the model, and all later ones.
func (m *Model) shut() {
	m.removed = true
	m.manager.refuse(m, m.errRemoved())
}

// ready reports whether the model can be used at once.
func (m *Model) ready() bool {
	return !m.stats.Asleep && !m.unloaded && !m.stats.Dropped && !m.preparing && !m.leaving
}

func (m *Model) busy() bool { return m.stats.Holds > 0 || m.preparing || m.leaving }

func (m *Model) touch() {
	m.manager.clock++
	m.lastUse = m.manager.clock
}

// noteEvent records that the model has come into use, gone out of use, or gone to sleep. That matters to others only if
// it can give them its memory.
func (m *Model) noteEvent() {
	if m.maySleep() {
		m.events++
		m.manager.events++
	}
	m.manager.broadcast()
}

func (m *Model) othersEvents() uint64 { return m.manager.events - m.events }

func (m *Model) othersBusy() bool {
	return slices.ContainsFunc(m.manager.models, func(other *Model) bool {
		return other != m && other.maySleep() && other.busy()
	})
}

// contendedSince reports whether another model may have stood in the way of an allocation, at any time since
// othersEvents returned the given count. If none has, a refusal by the device is final.
func (m *Model) contendedSince(othersEvents uint64) bool {
	return m.othersEvents() != othersEvents || m.othersBusy()
}
