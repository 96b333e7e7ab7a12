package adapt

// This file carries out the frees that an Ordered has put off.

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/poll"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// Where giving a block back waits for the device, one wait is shared among this much.
const (
	maxReadyBytes  = 1 << 30
	maxReadyBlocks = 1 << 14
)

func (o *Ordered[P]) putOffFree(block mr.Block[P], s *mr.Stream) error {
	below, err := mr.UsesOf(o.upstream, block.Ptr) // a base resource would refuse an exported block
	if err != nil {
		return err
	}
	f, err := fenceBehind(s, below)
	if err == nil {
		// The race detector must judge the free now. When the upstream hears of it depends on timing.
		o.detector.Adopt(driver.Addr(block.Ptr), block.Layout.Size)
		o.detector.Freed(driver.Addr(block.Ptr), block.Layout.Size, s, f)
		o.putOff.Add(block.Ptr, block.Layout, struct{}{})
		o.rounded.Add(int64(units.RoundUp(block.Layout.Size, mr.DefaultAlign)))
		o.waiting.Add(f, block)
		o.joinOnce.Do(o.joinReclaimers)
	}
	return err
}

// joinReclaimers lets a pool that finds the device full have the frees carried out, since no call may come to do that.
func (o *Ordered[P]) joinReclaimers() {
	if P(0).Kind() != mr.DeviceMemory {
		return
	}
	o.leaveReclaimers = o.dev.AddReclaimer(&mr.Reclaimer{
		Yield: func(int) bool {
			given := o.given.Load()
			_ = o.collect(false, o.hidesWait != mr.WaitsForDevice) // Trim and Close report it
			return o.given.Load() != given
		},
		Spare: func() int {
			if _, ready := o.readyNow(); o.waiting.AllHeld() {
				return ready
			}
			return o.pendingBytes()
		},
		Reclaim: func(ctx context.Context, size int) error {
			keep := max(o.pendingBytes()-size, 0)
			return o.drain(ctx, func() bool { return o.pendingBytes() <= keep })
		},
	})
}

func (o *Ordered[P]) pendingBytes() int { return o.putOff.Stats().Live.Current }

// collect sweeps for the blocks whose work is done and, if it may, frees them upstream. Its error is a fence's.
func (o *Ordered[P]) collect(thorough, mayFree bool) (err error) {
	makeReady := func(b mr.Block[P]) { o.ready, o.readyBytes = append(o.ready, b), o.readyBytes+b.Layout.Size }
	o.mu.Lock()
	if thorough {
		err = o.waiting.SweepAll(makeReady)
	} else {
		err = o.waiting.Sweep(makeReady)
	}
	o.mu.Unlock()
	for mayFree && o.giveBackOne() {
	}
	return err
}

// makeRoom collects before an allocation. It refuses if too much is left that only a waiting caller can give back.
func (o *Ordered[P]) makeRoom(l mr.Layout) error {
	_ = o.collect(false, o.hidesWait != mr.WaitsForDevice) // Trim and Close report it
	if o.hidesWait != mr.WaitsForDevice || !o.overfull() {
		return nil
	}
	return cmp.Or[error](l.Check(), &mr.OutOfMemoryError{
		Layer: "stream-ordered adaptor", Requested: l.Size, TrimmingHelps: true,
		Live: max(0, int(o.liveBytes.Load())), Pending: o.pendingBytes(),
		Wait: o.waitFunc(func() bool { return !o.overfull() }, nil),
	})
}

func (o *Ordered[P]) overfull() bool {
	blocks, bytes := o.readyNow()
	return bytes >= maxReadyBytes || blocks >= maxReadyBlocks
}

func (o *Ordered[P]) readyNow() (blocks, bytes int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.ready), o.readyBytes
}

func (o *Ordered[P]) collectAfterFree() {
	if o.closed.Load() { // no later call will come
		o.countWait(never)
		_ = o.drain(context.Background(), never)
	} else {
		_ = o.collect(false, o.hidesWait != mr.WaitsForDevice)
	}
}

// giveBackOne frees a ready block upstream, and reports whether there was one.
func (o *Ordered[P]) giveBackOne() bool {
	o.mu.Lock()
	last := len(o.ready) - 1
	if last < 0 {
		o.mu.Unlock()
		return false
	}
	b := o.ready[last]
	o.ready, o.readyBytes = o.ready[:last], o.readyBytes-b.Layout.Size
	o.inFlight.Add(1)
	o.mu.Unlock()
	defer o.inFlight.Add(-1)

	if err := o.giveBack(b); err != nil {
		o.refused.Add(func() error { return o.giveBack(b) })
		o.mu.Lock()
		defer o.mu.Unlock()
		o.failure = cmp.Or(o.failure, fmt.Errorf("a free that was put off failed: %w", err))
	}
	return true
}

func (o *Ordered[P]) giveBack(b mr.Block[P]) error {
	err := o.putOff.Free(b.Ptr, b.Layout, func(struct{}, mr.Uses) error {
		o.detector.Forget(driver.Addr(b.Ptr), b.Layout.Size)
		return o.dev.Housekeep(func() error { return o.upstream.Deallocate(b.Ptr, b.Layout, nil) })
	})
	if err == nil {
		o.rounded.Add(-int64(units.RoundUp(b.Layout.Size, mr.DefaultAlign)))
		o.given.Add(1)
		o.recorded.Add(-1)
	}
	return err
}

// drain waits and collects until enough says so, or the frees from before the call have all been carried out. It asks
// about every stream when it begins and when it ends, and about a few after each wait in between.
func (o *Ordered[P]) drain(ctx context.Context, enough func() bool) error {
	earlier := o.waiting.Fence()
	if err := o.collectPatiently(ctx, true); err != nil || enough() {
		return err
	}
	return o.collectUntil(ctx, enough, func() bool {
		done, _ := earlier.Done() // the collection meets the same error
		return done
	})
}

// collectUntil waits and collects until enough says so, or nothing can be waited for, or over has said so before a
// collection.
func (o *Ordered[P]) collectUntil(ctx context.Context, enough, over func() bool) error {
	for {
		wait := o.waiting.Waiter() // first, so that it sees a sweep by another goroutine that makes over true
		last := over()
		if err := o.collectPatiently(ctx, last); err != nil || enough() {
			return err
		}
		if last || wait == nil { // what is left is in the hands of other goroutines
			return poll.Until(ctx, func() (bool, error) { return o.inFlight.Load() == 0 || enough(), nil }, nil)
		}
		if err := wait(ctx); err != nil {
			return err
		}
	}
}

// waitFunc returns the Wait function of a refusal, which collects until enough says so, or until the upstream's Wait
// returns if there is one. That may collect here too, as this adaptor's reclaimer, so the wait is counted first.
func (o *Ordered[P]) waitFunc(enough func() bool, upstreams func(context.Context) error) func(context.Context) error {
	wait := waitForEither(upstreams, func(ctx context.Context) error { return o.collectUntil(ctx, enough, never) })
	return func(ctx context.Context) error {
		o.countWait(enough)
		return wait(ctx)
	}
}

// countWait counts a call that is about to wait for queued work.
func (o *Ordered[P]) countWait(enough func() bool) {
	if o.waiting.Len() > 0 && !enough() {
		o.hostWaits.Add(1)
	}
}

func never() bool { return false }

// collectPatiently is collect for a caller who may wait. The driver's own wait for the device cannot be cancelled, so
// that wait is made here first.
func (o *Ordered[P]) collectPatiently(ctx context.Context, thorough bool) error {
	if o.hidesWait != mr.WaitsForDevice || ctx.Done() == nil {
		return o.collect(thorough, true)
	}
	err := o.collect(thorough, false)
	if ready, _ := o.readyNow(); ready == 0 {
		return err
	}
	if failure := o.dev.AwaitIdle(ctx); failure != nil && ctx.Err() != nil { // the free reports any other
		return failure
	}
	return errors.Join(err, o.collect(thorough, true))
}

// explain adds to the upstream's refusal what is held here. The count of frees is from before the request.
func (o *Ordered[P]) explain(err error, given uint64) error {
	refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
	if !ok {
		return err
	}
	// A block moves on from each of these states to the next, so none is missed by looking at them in this order.
	waitable := !o.waiting.AllHeld() // the wait reports an unreadable fence
	ready, _ := o.readyNow()
	progress := func() bool { return o.given.Load() != given }
	pending, helps := o.pendingBytes(), waitable || ready > 0 || o.inFlight.Load() > 0 || progress()
	if pending == 0 && !helps {
		return err
	}
	amended := *refusal
	amended.Live, amended.Pending = max(0, refusal.Live-pending), refusal.Pending+pending
	if tooLarge := refusal.Limit > 0 && refusal.Requested > refusal.Limit; helps && !tooLarge {
		amended.Wait = o.waitFunc(progress, refusal.Wait)
	} else if !waitable { // so graphs and exports hold all that is pending
		for b, f := range o.waiting.All() {
			amended.NotePending(f, b.Layout.Size)
		}
	}
	return &amended
}

// Trim waits for the frees that were put off and carries them out, until at most keep bytes are pending. Blocks that
// an open graph or an export uses stay. It reports a free that the upstream has refused since the last call, and tries
// it again.
func (o *Ordered[P]) Trim(ctx context.Context, keep int) error {
	retried := o.refused.Run()
	enough := func() bool { return o.pendingBytes() <= keep }
	o.countWait(enough)
	err := o.drain(ctx, enough)
	o.mu.Lock()
	defer o.mu.Unlock()
	err, o.failure = errors.Join(err, cmp.Or(o.failure, retried)), nil
	return err
}

// Close waits for the frees that were put off and carries them out. It reports the blocks that remain:
// live ones, which can still be freed, and those of an open graph, for which Close can be called again.
func (o *Ordered[P]) Close() error {
	wasClosed := o.closed.Swap(true)
	o.mayPass.Store(false)
	if o.joinOnce.Do(func() {}); o.leaveReclaimers != nil {
		o.leaveReclaimers()
	}
	if err := o.Trim(context.Background(), 0); err != nil || wasClosed {
		return err
	}
	live := mr.Stats{Live: mr.Gauge{Current: int(o.liveBytes.Load())}}
	if err := live.CheckClose("stream-ordered adaptor"); err != nil && !o.uncounted.Load() {
		return err
	}
	if o.pendingBytes() == 0 {
		return nil
	}
	return fmt.Errorf("%w: an open graph or an export still holds %s", mr.ErrCapturing, units.Format(o.pendingBytes()))
}
