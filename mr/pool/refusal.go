package pool

// A request that found no memory tries again if another goroutine was just then calling the upstream, or if another
// pool or a pressure callback gives something up. Failing that, the request's error says what would help.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// maxTries ends a request whose callbacks keep claiming to have helped.
const maxTries = 16

// errCaptureBegan says that a stream began a capture just as its blocks were being taken. The next try skips that
// stream's cache.
var errCaptureBegan = fmt.Errorf("%w: a stream with freed blocks began a capture", errFull)

// OnPressure adds a callback for when the pool is about to refuse a request of size bytes. It reports whether it freed
// anything, in which case the pool tries again, up to 16 times. Callbacks run in the order they were added, on the
// goroutine that allocates, with no lock held. Calling remove takes the callback away.
func (p *Pool[P]) OnPressure(callback func(size int) (freed bool)) (remove func()) {
	if callback == nil {
		return func() {}
	}
	return addTo(&p.engine, &p.onPressure, &callback)
}

// addTo takes the lock, and adds an item to one of the engine's lists until remove is called. The list is copied, since
// someone may be reading it with the lock released.
func addTo[T any](e *engine, list *[]*T, item *T) (remove func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	*list = append(slices.Clip(*list), item)
	return func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		*list = slices.DeleteFunc(slices.Clone(*list), func(t *T) bool { return t == item })
	}
}

// findWithRetries calls findOrGrow, up to maxTries times, until it returns a held block. It tries again only if a
// capture got in the way, an upstream call has returned, or a child or a pressure callback has freed memory.
func (e *engine) findWithRetries(r *request) (blocks.ID, error) {
	for try, least := 1, e.stats.Reserved.Current; ; try++ {
		id, err := e.findOrGrow(r)
		if !errors.Is(err, mr.ErrOutOfMemory) {
			return id, err
		}
		if now := e.stats.Reserved.Current; now < least { // a trim makes room one piece at a time, for many tries
			try, least = 1, now
		}
		if try == maxTries || !errors.Is(err, errCaptureBegan) && !e.findMoreRoom(r, err) {
			return 0, e.refusal(r, err)
		}
		if err := e.ready(); err != nil {
			return 0, err
		}
		r.reach, r.upstreamRefused = reachFor(r.size), false
		if id := e.collectAndFit(r, false); id != 0 {
			return id, nil
		}
	}
}

// findMoreRoom reports whether r, which has been refused for the given cause, is worth another try. It releases the
// lock, and another request may learn meanwhile that more of the device is free.
func (e *engine) findMoreRoom(r *request, cause error) bool {
	ceiling := e.device.ceiling
	return e.awaitRoomFromUpstream(r, cause) || e.askForMemory(r, cause) || e.device.ceiling > ceiling
}

// askForMemory calls the private pools over this one, the device's other pools and then the pressure callbacks, with
// the lock released, until one of them frees memory for r, which has been refused for the given cause.
func (e *engine) askForMemory(r *request, cause error) (freed bool) {
	children, short, waking := e.children, e.deviceShortfall(r, cause), e.unbacked()
	e.unlocked(func() {
		freed = slices.ContainsFunc(children, func(child *Child) bool { return child.Yield() }) ||
			short > 0 && e.dev.Yield(short, e.reclaimer) ||
			!waking && e.relievePressure(r.want) // Wake calls them itself
	})
	return freed
}

// relievePressure calls the pressure callbacks until one of them frees memory. The caller does not hold the lock.
func (e *engine) relievePressure(size int) (freed bool) {
	e.mu.Lock()
	callbacks := e.onPressure
	e.mu.Unlock()
	return slices.ContainsFunc(callbacks, func(callback *func(int) bool) bool { return (*callback)(size) })
}

// refusal returns the error for a request that failed for the given cause.
func (e *engine) refusal(r *request, cause error) error {
	e.stats.Failures++
	refusal := &mr.OutOfMemoryError{Layer: "pool", Err: r.fenceErr}
	defer e.offerReclaim(refusal, r, e.deviceShortfall(r, cause))
	defer e.nameHolders(refusal, r, cause)
	room := 0 // what growth could add
	if below, ok := errors.AsType[*mr.OutOfMemoryError](cause); ok {
		*refusal = *below
		if room = below.Free; below.Limit == 0 {
			room = r.size - 1
		}
	} else if errors.Is(cause, errFull) {
		if room = e.room(true); e.backing.pageSize() > 0 {
			room &^= e.backing.pageSize() - 1
		}
		if e.opts.Headroom == 0 && e.backing.pageSize() > 0 && e.deviceFree() < e.maxSize-e.stats.Reserved.Current {
			refusal.Layer, refusal.Limit, refusal.Free = "device", e.dev.Info().Memory-e.device.barred, e.deviceFree()
		} else if e.maxSize != math.MaxInt {
			refusal.Limit, refusal.Free = e.maxSize, room
		}
	} else {
		refusal.Err = cause
	}

	now := e.snapshot(nil, 0)
	refusal.Requested, refusal.Live, refusal.Pending = r.want, now.Live.Current, now.Pending
	refusal.Cached, refusal.LargestFree = now.Cached, now.LargestFree
	if !r.growthFailed || r.size-room > now.Cached+now.Pending+e.calls.incoming {
		return refusal
	}
	if wait := e.waitFunc(r, now); wait != nil {
		refusal.Wait = wait
	}
	refusal.Err = cmp.Or(refusal.Err, r.fenceErr)
	refusal.PagingHelps = e.backing.pageSize() == 0 && e.kind == mr.DeviceMemory && e.private == nil &&
		refusal.Wait == nil && r.size-room <= now.Cached && now.Fragmented > 0
	return refusal
}

// waitFunc returns the Wait function of r's error, or nil if waiting would not help. A caller who can block runs that
// function, without the lock, before trying again.
func (e *engine) waitFunc(r *request, now mr.Stats) func(context.Context) error {
	var wait func(context.Context) error
	switch {
	case r.upstreamMayHelp && e.calls.count > 0:
		wait = e.calls.waiter()
	case now.Cached > now.Fragmented && e.backing.shrinkWaits():
		wait = e.giveBackIdle
	default:
		if wait = e.pending.Waiter(); wait == nil {
			return nil
		}
	}
	return func(ctx context.Context) error {
		e.mu.Lock()
		e.stats.HostWaits++
		e.mu.Unlock()
		return wait(ctx)
	}
}

// giveBackIdle is the step that Allocate must skip where the driver's free waits for the device. It takes the lock.
func (e *engine) giveBackIdle(ctx context.Context) error {
	// The free cannot be cancelled, so wait first for what it would wait for.
	if err := e.dev.AwaitIdle(ctx); err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stats.Retries++
	return e.backing.shrink(ctx, 0)
}
