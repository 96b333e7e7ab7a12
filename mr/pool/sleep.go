package pool

// Sleep is a state of a paged pool: its addresses and its block table stay, and its pieces go. Frees go on changing the
// table meanwhile, and the wake maps new pieces under what is then left.
//
// Falling asleep has two steps. First the pool refuses new work, waits for the old and saves the contents; if that
// fails, it simply goes on awake. From then on it is unbacked, and only a wake that succeeds in full ends that.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pinned"
)

// A sleeper is the paged backing's own part of the state.
type sleeper struct {
	turn      chan struct{} // has an element while a call puts the pool to sleep or wakes it
	noPieces  bool          // the blocks have no memory, and their contents are in the backup or dropped
	dropped   bool
	backup    backup
	oldPieces spans.Map[struct{}] // where the pieces of the range lay before the sleep
}

// unbacked reports whether the pool is a paged one whose blocks have no memory.
func (e *engine) unbacked() bool {
	p := e.pagedBacking()
	return p != nil && p.noPieces
}

// Asleep reports whether the pool, or a paged pool that it has memory of, is asleep or on its way there or
// back.
func (p *Pool[P]) Asleep() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.asleep()
}

// Sleep gives back all the memory of a paged pool, and keeps its addresses. It first copies the live blocks into one
// block of backup. If backup is nil it drops their contents, and they are zero after the wake.
//
// It waits, until ctx ends, for the work on the streams that have been made or wrapped on the device and its peers.
// From its start until the end of [Pool.Wake], allocations, copies, fills and launches of graphs that use the pool fail
// with [mr.ErrAsleep], and so do allocations from the pools and arenas that are built on it. Frees work. Nothing can
// stop the caller's own kernels, nor a graph whose use of the pool was never declared.
//
// If it fails before it has given anything back, the pool is awake as before. Otherwise it is asleep, and another call
// gives back the rest. Sleep is repeatable, and refuses a pool that has an exported or retained block.
func (p *Pool[P]) Sleep(ctx context.Context, backup mr.MemoryResource[pinned.Ptr]) error {
	return p.inTurn(ctx, func(paged *pages) error { return paged.fallAsleep(ctx, backup) })
}

// inTurn calls change with the lock held, once no other call is putting the pool to sleep or waking it.
func (e *engine) inTurn(ctx context.Context, change func(*pages) error) error {
	p := e.pagedBacking()
	if p == nil {
		return fmt.Errorf("%w: only a pool from NewPaged can sleep", mr.ErrUnsupported)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case p.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	defer func() { <-p.turn }()
	if err := e.checkOpen(); err != nil {
		return err
	}
	return change(p)
}

func (p *pages) fallAsleep(ctx context.Context, to mr.MemoryResource[pinned.Ptr]) error {
	if p.noPieces {
		return p.unmapAll()
	}
	if p.exports > 0 {
		return fmt.Errorf("%w: the pool cannot sleep while %d of its blocks are exported to other processes",
			mr.ErrUnsupported, p.exports)
	}
	err := p.suspend(ctx)
	if err == nil {
		err = p.freeBackup(ctx) // of an earlier sleep, if that free failed
	}
	if err == nil && to != nil {
		err = p.saveContents(ctx, to)
	}
	if err != nil {
		return errors.Join(err, p.resume())
	}
	p.noPieces, p.dropped = true, to == nil
	for m := range p.mapped.Within(p.base, p.base+p.span) {
		p.oldPieces.Put(m.Lo, m.Hi, struct{}{})
	}
	return p.unmapAll()
}

// suspend refuses new work, and waits until no work and no call uses the pool's memory.
func (p *pages) suspend(ctx context.Context) (err error) {
	p.sleep.asleep.Store(true)
	clear(p.fastCaches[:])
	p.unlocked(func() {
		p.sleep.eachFollower(func(e *engine) { clear(e.fastCaches[:]) })
		p.access.RLock()
		users := p.users
		p.access.RUnlock()
		err = p.residency.Suspend(ctx, users...)
	})
	if err == nil {
		err = p.awaitCalls(ctx)
	}
	if err != nil {
		return err
	}
	// These are done by now, unless they are frees that have come since, or on streams of other devices.
	if err := p.waitOnHost(ctx, p.pending.Fence(), p.stale.Fence()); err != nil {
		return err
	}
	return cmp.Or(p.collectPending(everyCache), p.unmapAndRelease(ctx, true), p.awaitCalls(ctx))
}

// awaitCalls waits until no other goroutine is calling the driver for the pool.
func (p *pages) awaitCalls(ctx context.Context) error {
	for p.calls.count > 0 {
		if !p.awaitUpstreamCallFor(ctx, math.MaxInt64) {
			return ctx.Err()
		}
	}
	return nil
}

// resume ends the refusal of work, in a pool whose blocks have their memory and their contents.
func (p *pages) resume() error {
	if err := p.awaitCopies(); err != nil {
		return err
	}
	p.residency.Resume(p.dropped)
	p.dropped = false
	p.sleep.asleep.Store(false)

	// The pool's users need not wait for a free that waits for the work of all the others.
	briefly, cancel := context.WithTimeout(context.Background(), unseenWorkTimeout)
	defer cancel()
	_ = p.freeBackup(briefly) // the next sleep, wake or Close tries again, and reports it
	return nil
}

// unmapAll gives back every piece. It tries twice, so that a passing fault does not leave the pool with memory.
func (p *pages) unmapAll() error {
	if err := p.awaitCopies(); err != nil {
		return err
	}
	for g := range p.growables.all.All() {
		p.setMapped(g.Value, 0)
	}
	p.discard(0, math.MaxInt)
	var err error
	for range 2 {
		if err = cmp.Or(p.unmapAndRelease(context.Background(), false), p.unreserveFreed()); err == nil {
			break
		}
	}
	return cmp.Or(p.awaitCalls(context.Background()), err)
}

// trimAsleep is the trim of an unbacked pool, which can have only pieces that the driver has failed to take back. If
// the pool is closed and empty, its addresses go too.
func (p *pages) trimAsleep(ctx context.Context) error {
	if len(p.turn) > 0 {
		return nil
	}
	if p.closed {
		if err := cmp.Or(p.waitOnHost(ctx, p.pending.Fence()), p.collectPending(everyCache)); err != nil {
			return err
		}
	}
	return p.shrink(ctx, 0)
}

// endSleep is Close's part. It waits for a sleep or a wake that is under way, and gives up the backup.
func (e *engine) endSleep() error {
	p := e.pagedBacking()
	if p == nil {
		return nil
	}
	if len(p.turn) == 0 && !p.sleep.isAsleep() && p.backup.block == nil {
		return nil
	}
	e.unlocked(func() { p.turn <- struct{}{} })
	defer func() { <-p.turn }()
	if p.noPieces {
		return errors.Join(p.unmapAll(), p.freeBackup(context.Background()))
	}
	return errors.Join(p.resume(), p.freeBackup(context.Background()))
}
