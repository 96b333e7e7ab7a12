package adapt

// This file carries out the frees that an Ordered has put off.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
)

// collect finds the blocks whose work is done and, if it may, frees them upstream. Its error is a fence's.
func (o *Ordered[P]) collect(mayFree bool) error {
	o.mu.Lock()
	err := o.waiting.sweep(func(b *orderedBlock[P]) {
		if b.fences--; b.fences == 0 {
			o.makeReady(b)
		}
	})
	o.mu.Unlock()
	for mayFree && o.giveBackOne() {
	}
	return err
}

// makeReady needs mu.
func (o *Ordered[P]) makeReady(b *orderedBlock[P]) {
	o.ready, o.readyBytes = append(o.ready, b), o.readyBytes+b.Layout.Size
}

// makeRoom collects before an allocation. It refuses if too much is left that only a waiting caller can give back.
func (o *Ordered[P]) makeRoom(l mr.Layout) error {
	_ = o.collect(!o.freeWaits) // Trim and Close report it
	if !o.freeWaits {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if err := l.Check(); err != nil || !o.overfull() {
		return err
	}
	return &mr.OutOfMemoryError{
		Layer: "stream-ordered adaptor", Requested: l.Size, TrimmingHelps: true,
		Live: max(0, int(o.lent.Load())), Pending: o.pending,
		Wait: func(ctx context.Context) error { return o.drain(ctx, func() bool { return !o.overfull() }) },
	}
}

// overfull needs mu.
func (o *Ordered[P]) overfull() bool {
	return o.readyBytes >= maxReadyBytes || len(o.ready) >= maxReadyBlocks
}

func (o *Ordered[P]) collectAfterFree() {
	if o.closed.Load() { // no later call will come
		_ = o.drain(context.Background(), func() bool { return false })
	} else {
		_ = o.collect(!o.freeWaits)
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
	o.remove(b) // first, as the upstream may hand out the address before its free returns
	o.inFlight++
	o.mu.Unlock()

	err := errUpstreamPanicked
	defer func() { o.landed(b, err) }()
	err = o.upstream.Deallocate(b.Ptr, b.Layout, nil)
	return true
}

var errUpstreamPanicked = errors.New("the upstream's free panicked")

func (o *Ordered[P]) landed(b *orderedBlock[P], err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.inFlight--
	if err != nil {
		o.insert(b)
		o.refused = append(o.refused, b)
		o.failure = cmp.Or(o.failure, fmt.Errorf("a free that was put off failed: %w", err))
		return
	}
	o.pending -= b.Layout.Size
	o.given.Add(1)
	o.delayed.Add(-1)
	o.recycle(b)
}

// outstanding reports whether waiting would give back a block from among the first so many frees. It needs mu.
func (o *Ordered[P]) outstanding(frees uint64) bool {
	if len(o.ready)+o.inFlight > 0 {
		return true
	}
	for b := range o.waiting.waitable {
		if b.freed <= frees && !b.heldByGraph() {
			return true
		}
	}
	return false
}

func (b *orderedBlock[P]) heldByGraph() bool {
	return slices.ContainsFunc(b.uses, func(u streamUse) bool { return u.fence.HeldByGraph() })
}

// drain waits and collects until enough, which runs under mu, says so, or the earlier frees are all carried out.
func (o *Ordered[P]) drain(ctx context.Context, enough func() bool) error {
	o.mu.Lock()
	earlier := o.frees
	o.mu.Unlock()
	return pollUntil(ctx, func() (bool, error) {
		err := o.collectPatiently(ctx)
		o.mu.Lock()
		defer o.mu.Unlock()
		return enough() || !o.outstanding(earlier), err
	})
}

// collectPatiently is collect for a caller who may wait. The driver's own wait for the device cannot be cancelled, so
// that wait is made here first.
func (o *Ordered[P]) collectPatiently(ctx context.Context) error {
	if !o.freeWaits || ctx.Done() == nil {
		return o.collect(true)
	}
	err := o.collect(false)
	o.mu.Lock()
	ready := len(o.ready)
	o.mu.Unlock()
	if ready == 0 {
		return err
	}
	if failure := o.dev.Synchronize(ctx); failure != nil && ctx.Err() != nil { // the free reports any other
		return failure
	}
	return errors.Join(err, o.collect(true))
}

// explain adds to the upstream's refusal what is held here. The count of frees is from before the request.
func (o *Ordered[P]) explain(err error, given uint64) error {
	refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
	if !ok {
		return err
	}
	progress := func() bool { return o.given.Load() != given }
	o.mu.Lock()
	pending, helps := o.pending, progress() || o.outstanding(o.frees)
	o.mu.Unlock()
	if pending == 0 && !helps {
		return err
	}
	amended := *refusal
	amended.Live, amended.Pending = max(0, refusal.Live-pending), refusal.Pending+pending
	if tooLarge := refusal.Limit > 0 && refusal.Requested > refusal.Limit; helps && !tooLarge {
		amended.Wait = waitForEither(refusal.Wait, func(ctx context.Context) error { return o.drain(ctx, progress) })
	}
	return &amended
}

// Trim waits for the frees that were put off and carries them out, until at most keep bytes are pending. Blocks that
// an open graph uses stay. It reports a free that the upstream has refused since the last call, and tries it again.
func (o *Ordered[P]) Trim(ctx context.Context, keep int) error {
	if !o.valid() {
		return errNoUpstream
	}
	o.mu.Lock()
	for _, b := range o.refused {
		o.makeReady(b)
	}
	o.refused = nil
	o.mu.Unlock()
	err := o.drain(ctx, func() bool { return o.pending <= keep })
	o.mu.Lock()
	defer o.mu.Unlock()
	err, o.failure = errors.Join(err, o.failure), nil
	return err
}

// Close waits for the frees that were put off and carries them out. It reports the blocks that remain:
// live ones, which can still be freed, and those of an open graph, for which Close can be called again.
func (o *Ordered[P]) Close() error {
	if !o.valid() {
		return nil
	}
	wasClosed := o.closed.Swap(true)
	if err := o.Trim(context.Background(), 0); err != nil || wasClosed {
		return err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if live := int(o.lent.Load()); live > 0 && !o.skipped {
		return fmt.Errorf("the stream-ordered adaptor was closed with %s still live", units.Format(live))
	}
	if o.pending > 0 && o.inFlight == 0 {
		return fmt.Errorf("%w: an open graph still holds %s", mr.ErrCapturing, units.Format(o.pending))
	}
	return nil
}
