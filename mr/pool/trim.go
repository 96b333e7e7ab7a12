package pool

// Memory goes back only once it is clean. Trim and Close wait for that; the idle timer takes what is ready.

import (
	"context"
	"errors"
	"fmt"
	"time"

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
			if failure := f.Wait(ctx); err == nil && !errors.Is(failure, mr.ErrDeviceLost) {
				err = failure
			}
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
	err := e.trim(context.Background(), 0)
	switch live := e.table.Count.Current; {
	case live > 0:
		return errors.Join(err, fmt.Errorf("the pool was closed with %d live block(s), %s in all",
			live, units.Format(e.table.Wanted.Current)))
	case err == nil && e.stats.Reserved.Current > 0 && !e.outlivesClose():
		return fmt.Errorf("the pool was closed while a graph or another process holds %s of it",
			units.Format(e.stats.Reserved.Current))
	}
	return err
}

// An idler is the goroutine that gives back idle memory.
type idler struct {
	cancel context.CancelFunc
	done   chan struct{}
}

func (e *engine) startIdler() {
	ctx, cancel := context.WithCancel(context.Background())
	e.idler = &idler{cancel, make(chan struct{})}
	go func() {
		defer close(e.idler.done)
		for ticks := time.Tick(e.opts.IdleTimeout); ; {
			select {
			case <-ticks:
				e.releaseIdle()
			case <-ctx.Done():
				return
			}
		}
	}()
}

func (i *idler) stop() {
	i.cancel()
	<-i.done
}

// releaseIdle gives back what was not needed since its last call. It takes the lock.
func (e *engine) releaseIdle() {
	e.mu.Lock()
	defer e.mu.Unlock()
	// The table's peak serves as this period's, once the statistics have remembered it.
	needed := e.table.Bytes.Peak
	e.stats.Allocated.Peak = max(e.stats.Allocated.Peak, needed)
	e.table.Bytes.Peak = e.table.Bytes.Current
	if e.table.Count.Added != e.idleMark {
		e.idleMark = e.table.Count.Added
		needed += needed / 4 // a busy pool needs room between its blocks too, and would only grow again
	}
	if e.stats.Reserved.Current > needed {
		// Nobody is there to tell of a failure. It loses nothing, and the next Trim or Close meets it again.
		_ = e.collect(nil, true)
		_ = e.backing.shrink(needed + e.stats.Pending)
	}
}
