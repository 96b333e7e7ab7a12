package pool

// An upstream is user code, so the lock is released around every call to it. Meanwhile the bytes are in transit: they
// count against the cap, and a request that finds no room waits for the call to return before it gives up.

import (
	"context"
	"errors"
	"time"
)

// patience bounds a wait for the upstream, whose own callback may be the one that waits.
const patience = 2 * time.Second

// transit counts the calls to the upstream that are under way.
type transit struct {
	freeWaits bool // giving a chunk back waits for the whole device
	calls     int
	incoming  int           // the bytes that they ask for
	returned  chan struct{} // closed when the next one returns; nil if nobody waits for that
}

func (e *engine) inTransit(incoming int, call func()) {
	t := &e.transit
	t.calls, t.incoming = t.calls+1, t.incoming+incoming
	defer func() {
		t.calls, t.incoming = t.calls-1, t.incoming-incoming
		if t.returned != nil {
			close(t.returned)
			t.returned = nil
		}
	}()
	e.unlocked(call)
}

// waiter returns a function, to be called without the lock, that waits for the next call to return.
func (t *transit) waiter() func(context.Context) error {
	if t.returned == nil {
		t.returned = make(chan struct{})
	}
	returned := t.returned
	return func(ctx context.Context) error {
		select {
		case <-returned:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// awaitReturn waits for the next call to return, and reports false if it runs out of patience.
func (e *engine) awaitReturn() (returned bool) {
	wait := e.transit.waiter()
	e.unlocked(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		returned = wait(ctx) == nil
	})
	return returned
}

// awaitTransit waits for the calls that may bring r room, and reports whether one has. A call that fails frees only
// its share of the cap: if requests tried again for more than that, they would keep each other going for ever.
func (e *engine) awaitTransit(r *request, cause error) bool {
	t, before := &e.transit, e.stats.Reserved
	r.behindTransit = false
	if r.size > e.maxSize-e.table.Bytes.Current {
		return false
	}
	for left := t.calls; left > 0 && t.calls > 0; left-- {
		// A free that waits for the device is not for Allocate to wait for.
		if t.freeWaits && t.incoming == 0 || !e.awaitReturn() {
			r.behindTransit = true
			return false
		}
		if errors.Is(cause, errFull) || e.stats.Reserved != before {
			r.behindTransit = true // should this be its last try
			return true
		}
	}
	return false
}
