package models

import (
	"container/list"
	"context"
	"fmt"
)

// A hold keeps a model awake. The manager's lock guards it.
type hold struct {
	model        *Model
	exclusive    bool   // no other model that may sleep is held meanwhile
	nested       bool   // its caller has another, and so must not wait
	othersEvents uint64 // as they were when it was granted
	released     bool
}

// outerKey is the key of a context's value that is the *hold of [Model.Do], or stands for a load that is running.
type outerKey struct{ manager *Manager }

// A waiter is a request in the queue. It leaves that with either a hold or an error.
type waiter struct {
	model     *Model
	exclusive bool
	place     *list.Element
	answered  chan struct{}
	hold      *hold
	err       error
}

func (m *Model) acquire(ctx context.Context, exclusive bool) (*hold, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	g := m.manager
	outer, _ := ctx.Value(outerKey{g}).(*hold)
	g.mu.Lock()
	defer g.mu.Unlock()
	nested := outer != nil && !outer.released
	switch {
	case m.removed:
		return nil, m.errRemoved()
	case m.ready() && !exclusive && (nested || !m.maySleep() || g.admitting()):
		h := m.grant(false)
		h.nested = nested
		return h, nil
	case nested:
		return nil, fmt.Errorf("model %q is not ready, and to wait for it while using model %q could deadlock",
			m.name, outer.model.name)
	}

	if exclusive {
		m.stats.Retries++
	}
	w := g.enqueue(m, exclusive)
	g.unlocked(func() {
		select {
		case <-w.answered:
		case <-ctx.Done():
		}
	})
	if w.hold == nil && w.err == nil {
		w.err = fmt.Errorf("waiting for model %q: %w", m.name, ctx.Err())
		g.dequeue(w)
	}
	return w.hold, w.err
}

// grant makes a hold on a model that is ready. The caller holds the manager's lock.
func (m *Model) grant(exclusive bool) *hold {
	m.stats.Granted++
	if m.stats.Holds++; m.stats.Holds == 1 {
		m.noteEvent()
	}
	if exclusive {
		m.manager.exclusiveHolds++
	}
	return &hold{model: m, exclusive: exclusive, othersEvents: m.othersEvents()}
}

func (h *hold) release() {
	m, g := h.model, h.model.manager
	g.mu.Lock()
	defer g.mu.Unlock()
	if h.released {
		return
	}
	h.released = true
	m.touch()
	if g.releases++; h.exclusive {
		g.exclusiveHolds--
	}
	g.broadcast()
	if m.stats.Holds--; m.stats.Holds == 0 {
		m.noteEvent()
	}
}
