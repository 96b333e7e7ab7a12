package pool

// The lock is released around every slow call: to an upstream, which is user code, and to the driver. The bytes that
// such a call asks for count against the cap meanwhile. A request that will fit in what the call brings beyond its own
// request waits for it, and so does a request that finds no room, before it gives up.

import (
	"context"
	"errors"
	"time"

	"github.com/gpumr/gpumr/mr"
)

const (
	// upstreamTimeout bounds a wait for an upstream call, since the waiter may be a callback inside that very call.
	upstreamTimeout = 2 * time.Second
	// briefTimeout takes its place for a caller that can go on waiting by itself, and has a context to heed.
	briefTimeout = 10 * time.Millisecond
)

// upstreamCalls tracks the calls to the upstream, or the runs of calls to the driver, that are under way.
type upstreamCalls struct {
	freeWaits bool          // giving a chunk back waits for the whole device
	count     int           // of calls
	trims     int           // how many of them are giving back idle pieces
	incoming  int           // the bytes that the calls ask for
	outgoing  int           // the bytes of the chunks that the calls are giving back
	spare     int           // how many of the incoming bytes no request is waiting for yet
	returned  chan struct{} // closed when the next call returns; nil if nobody waits for that
}

// beginCall counts a call until end is called. Of its incoming bytes, spare will be idle.
func (e *engine) beginCall(incoming, spare int) (end func()) {
	calls := &e.calls
	calls.count, calls.incoming, calls.spare = calls.count+1, calls.incoming+incoming, calls.spare+spare
	return func() {
		calls.count, calls.incoming, calls.spare = calls.count-1, calls.incoming-incoming, calls.spare-spare
		if calls.returned != nil {
			close(calls.returned)
			calls.returned = nil
		}
	}
}

// shareable returns how many of the spare bytes of a growth for r others should wait for. A growth that is mostly for r
// itself may be long, and they do better to grow by themselves.
func shareable(spare int, r *request) int {
	if spare < r.size {
		return 0
	}
	return spare
}

// shareGrowth waits for a growth that is under way, if that has enough to spare for r, and reports whether r should
// look again.
func (e *engine) shareGrowth(r *request) bool {
	if e.calls.spare < r.size {
		return false
	}
	e.calls.spare -= r.size
	defer func() { e.calls.spare += r.size }()
	return e.awaitUpstreamCall(r.stream) || e.closed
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

// awaitUpstreamCall waits, with the lock released, for the next upstream call to return, on behalf of a request on s.
// It reports false on timeout.
func (e *engine) awaitUpstreamCall(s *mr.Stream) bool {
	timeout := upstreamTimeout
	if s.AllocatesWithContext() {
		timeout = briefTimeout
	}
	return e.awaitUpstreamCallFor(context.Background(), timeout)
}

func (e *engine) awaitUpstreamCallFor(ctx context.Context, timeout time.Duration) (returned bool) {
	wait := e.calls.waiter()
	e.unlocked(func() {
		ctx, cancel := context.WithTimeout(ctx, timeout)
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
		if calls.freeWaits && calls.incoming == 0 || !e.awaitUpstreamCall(r.stream) {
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

// allocateBriefly is Allocate on behalf of a caller that has a context, but on another stream than that caller's. A
// pool below then refuses soon, with a wait function, where it would block.
func allocateBriefly[P mr.Pointer](upstream mr.MemoryResource[P], l mr.Layout, s *mr.Stream) (P, error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	once := &oneTry[P]{MemoryResource: upstream}
	ptr, _ := mr.AllocateContext(ctx, once, l, s)
	return ptr, once.err
}

// A oneTry keeps a refusal from [mr.AllocateContext], which would wait.
type oneTry[P mr.Pointer] struct {
	mr.MemoryResource[P]
	err error
}

func (o *oneTry[P]) Allocate(l mr.Layout, s *mr.Stream) (ptr P, _ error) {
	ptr, o.err = o.MemoryResource.Allocate(l, s)
	return ptr, nil
}
