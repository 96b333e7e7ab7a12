package pool

// Memory goes back only once it is clean. Trim and Close wait for that.

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
)

// Trim gives back idle memory until at most keep bytes are reserved, or none is idle. It waits for the work behind
// earlier frees if it must, until ctx ends. It leaves alone what graphs, loans and capturing streams hold.
func (p *Pool[P]) Trim(ctx context.Context, keep int) error {
	e := p.engine()
	switch {
	case e.backing == nil:
		return errNotMade
	case keep < 0:
		return fmt.Errorf("%w: cannot keep %d bytes", mr.ErrInvalidLayout, keep)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.trim(ctx, keep)
}

func (e *engine) trim(ctx context.Context, keep int) error {
	// One wait for each generation covers all that was freed before the call.
	const waits = 2
	var err error
	if e.stats.Reserved.Current > keep {
		err = e.trimChildren(ctx)
	}
	if failure := e.awaitGraphs(ctx); failure != nil {
		return errors.Join(err, failure)
	}
	for round := 0; ; round++ {
		if e.stats.Reserved.Current > keep {
			err = errors.Join(err, e.collect(nil, true))
		}
		err = errors.Join(err, e.shrinkContext(ctx, keep))
		fences := e.awaited(true)
		if err != nil || round == waits || len(fences) == 0 || e.stats.Reserved.Current <= keep || e.inGraphs() {
			return err
		}
		if err := e.waitAll(ctx, fences); err != nil {
			return err
		}
	}
}

// shrinkContext shrinks. Where the driver's free waits for the device and cannot be cancelled, it does the waiting.
func (e *engine) shrinkContext(ctx context.Context, keep int) (err error) {
	c, chunked := e.backing.(*chunks)
	if chunked && e.transit.freeWaits && ctx.Done() != nil && e.stats.Reserved.Current > keep && c.anyIdle() {
		e.unlocked(func() { _ = e.dev.Synchronize(ctx) }) // any failure but the context's will be the free's too
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	return e.backing.shrink(keep)
}

func (e *engine) waitAll(ctx context.Context, fences []mr.Fence) (err error) {
	e.stats.HostWaits++
	e.unlocked(func() {
		for _, f := range fences {
			err = cmp.Or(err, await(ctx, f))
		}
	})
	return err
}

// Close gives back the pool's memory, waiting for queued work if it must, and refuses further allocation. It does not
// close the upstream. It is repeatable.
//
// Live blocks are reported in the error. They stay valid, and the rest of the memory goes back when the last is freed,
// in a Deallocate that may then wait. Memory that an open graph or a loan holds is reported too; after closing such a
// graph, call Close again.
func (p *Pool[P]) Close() error {
	e := p.engine()
	if e.backing == nil {
		return nil
	}
	if e.idler != nil {
		e.idler.stop()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	clear(e.quick[:])
	for e.transit.calls > 0 {
		if !e.awaitReturn() {
			break
		}
	}
	err := e.trim(context.Background(), 0)
	switch live := e.table.Count.Current; {
	case live > 0:
		return errors.Join(err, closedWith("pool", live, e.table.Wanted.Current))
	case err == nil && e.stats.Reserved.Current > 0 && !e.outlivesClose():
		return fmt.Errorf("the pool was closed while a graph or another process holds %s of it",
			units.Format(e.stats.Reserved.Current))
	}
	return err
}

// closedWith reports the live blocks of what has been closed, if it has any.
func closedWith(what string, live, size int) error {
	if live == 0 {
		return nil
	}
	return fmt.Errorf("the %s was closed with %d live block(s), %s in all", what, live, units.Format(size))
}
