package pool

// An upstream is user code, so the lock is released around every call to it. The bytes that such a call asks for count
// against the cap meanwhile, and a request that finds no room waits for the call to return before it gives up.

import (
	"context"
	"errors"
	"time"
)

// upstreamTimeout bounds a wait for an upstream call, since the waiter may be a callback inside that very call.
const upstreamTimeout = 2 * time.Second

// upstreamCalls tracks the calls to the upstream that are under way.
type upstreamCalls struct {
	freeWaits bool          // giving a chunk back waits for the whole device
	count     int           // of calls
	incoming  int           // the bytes that the calls ask for
	returned  chan struct{} // closed when the next call returns; nil if nobody waits for that
}

// callUpstream runs call with the lock released, and counts incoming bytes against the cap meanwhile.
func (e *engine) callUpstream(incoming int, call func()) {
	calls := &e.calls
	calls.count, calls.incoming = calls.count+1, calls.incoming+incoming
	defer func() {
		calls.count, calls.incoming = calls.count-1, calls.incoming-incoming
		if calls.returned != nil {
			close(calls.returned)
			calls.returned = nil
		}
	}()
	e.unlocked(call)
}

// waiter returns a function, to be called without the lock, that waits for the next call to return.
func (calls *upstreamCalls) waiter() func(context.Context) error {
	if calls.returned == nil {
		calls.returned = make(chan struct{})
	}
	returned := calls.returned
	return func(ctx context.Context) error {
		select {
		case <-returned:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// awaitUpstreamCall waits, with the lock released, for the next upstream call to return. It reports false on timeout.
func (e *engine) awaitUpstreamCall() (returned bool) {
	wait := e.calls.waiter()
	e.unlocked(func() {
		ctx, cancel := context.WithTimeout(context.Background(), upstreamTimeout)
		defer cancel()
		returned = wait(ctx) == nil
	})
	return returned
}

// awaitRoomFromUpstream waits for the upstream calls that may bring r room, and reports whether one has. A call that
// fails frees only its share of the cap, so it helps only a request that the cap refused. If other requests tried again
// too, they would keep each other going for ever.
func (e *engine) awaitRoomFromUpstream(r *request, cause error) bool {
	calls, before := &e.calls, e.stats.Reserved
	r.upstreamMayHelp = false
	if r.size > e.maxSize-e.table.Bytes.Current {
		return false
	}
	for left := calls.count; left > 0 && calls.count > 0; left-- {
		// A free that waits for the device is not for Allocate to wait for.
		if calls.freeWaits && calls.incoming == 0 || !e.awaitUpstreamCall() {
			r.upstreamMayHelp = true
			return false
		}
		if errors.Is(cause, errFull) || e.stats.Reserved != before {
			r.upstreamMayHelp = true // in case this is r's last try
			return true
		}
	}
	return false
}
