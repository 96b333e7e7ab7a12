package pool

// Memory goes back only once it is idle: no work uses it any more. Trim and Close wait for that.

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
)

// Trim gives back free memory until at most keep bytes are reserved, or none is free. It waits for the work behind
// earlier frees if it must, until ctx ends. It leaves alone what graphs, exports and capturing streams hold.
func (e *engine) Trim(ctx context.Context, keep int) error {
	if keep < 0 {
		return fmt.Errorf("%w: cannot keep %d bytes", mr.ErrInvalidLayout, keep)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.device.yielded = false
	return e.trim(ctx, keep)
}

func (e *engine) trim(ctx context.Context, keep int) error {
	var err error
	if e.stats.Reserved.Current > keep || e.unbacked() {
		err = e.trimChildren(ctx)
	}
	return errors.Join(err, e.trimOwn(ctx, keep))
}

// trimOwn is trim without the private pools over this one.
func (e *engine) trimOwn(ctx context.Context, keep int) (err error) {
	// One wait for each generation covers all that was freed before the call.
	const waits = 2
	if e.unbacked() {
		return e.pagedBacking().trimAsleep(ctx)
	}
	if err := e.awaitGraphs(ctx); err != nil {
		return err
	}
	for round := 0; ; round++ {
		if e.stats.Reserved.Current > keep {
			err = errors.Join(err, e.collect(nil, everyCache))
		}
		err = errors.Join(err, e.shrinkContext(ctx, keep))
		if err != nil || round == waits || e.stats.Reserved.Current <= keep || e.usedByGraphs() {
			return err
		}
		if e.pending.Waiter() == nil {
			return nil
		}
		if err := e.waitOnHost(ctx, e.pending.Fence()); err != nil {
			return err
		}
	}
}

// shrinkContext is backing.shrink, after the waits that need a context. One is for other trims, whose pieces still
// count as reserved. The other is for the device, if the driver's free would wait for that and cannot be cancelled.
func (e *engine) shrinkContext(ctx context.Context, keep int) (err error) {
	for e.calls.trims > 0 && e.stats.Reserved.Current > keep {
		if e.awaitUpstreamCallFor(ctx, upstreamTimeout) {
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		break // this may be a callback inside that very trim
	}
	if ctx.Done() != nil && e.stats.Reserved.Current > keep && e.backing.shrinkWaits() {
		e.unlocked(func() { _ = e.dev.AwaitIdle(ctx) }) // any failure but the context's will be the free's too
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	return e.backing.shrink(ctx, keep)
}

func (e *engine) waitOnHost(ctx context.Context, fences ...mr.Fence) (err error) {
	e.stats.HostWaits++
	e.unlocked(func() {
		for _, f := range fences {
			err = cmp.Or(err, f.Wait(ctx))
		}
	})
	return err
}

// Close gives back the pool's memory, waiting for queued work if it must, and refuses further allocation. It does not
// close the upstream. It is repeatable.
//
// Live blocks are reported in the error. They stay valid, and the rest of the memory goes back when the last is freed,
// in a Deallocate that may then wait. Memory that an open graph or an export holds is reported too; after closing such
// a graph, call Close again. A pool that is asleep gives up its backup, and stays asleep.
func (e *engine) Close() error {
	if e.stopIdleTimer != nil {
		e.stopIdleTimer()
	}
	if e.leaveSiblings != nil {
		e.leaveSiblings()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stopFollowing()
	e.closed = true
	clear(e.fastCaches[:])
	e.backing.stop()
	for e.calls.count > 0 {
		if !e.awaitUpstreamCallFor(context.Background(), upstreamTimeout) {
			break
		}
	}
	err := errors.Join(e.endSleep(), e.trim(context.Background(), 0))
	switch {
	case e.table.Count.Current > 0:
		return errors.Join(err, e.snapshot(nil, 0).CheckClose("pool"))
	case err == nil && e.stats.Reserved.Current > 0 && !e.hasParent():
		return fmt.Errorf("the pool was closed while a graph or another process holds %s of it",
			units.Format(e.stats.Reserved.Current))
	case err == nil && e.unbacked() && e.pagedBacking().span > 0:
		return errors.New("the pool was closed while a graph holds some of its addresses")
	}
	return err
}
