package pool

// The pools of one device are siblings, whoever made them. Each is an mr.Reclaimer of its idle memory, and one that
// finds the device full asks the others: for what is idle now before it takes the margin or refuses, and in its
// refusal's wait function for what queued work still uses.

import (
	"context"
	"errors"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
)

// joinSiblings is called before the pool is returned.
func (e *engine) joinSiblings() {
	if e.kind == mr.DeviceMemory && e.dev != nil {
		e.reclaimer = &mr.Reclaimer{Yield: e.yieldToSibling, Spare: e.spareForSibling, Reclaim: e.trimForSibling}
		e.leaveSiblings = e.dev.AddReclaimer(e.reclaimer)
	}
}

// yieldToSibling takes the lock. A failure only means that the sibling stays out of memory.
func (e *engine) yieldToSibling(size int) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	before, children := e.stats.Reserved.Current, e.children
	if len(children) > 0 {
		e.unlocked(func() {
			for _, child := range children {
				child.Yield()
			}
		})
	}
	if e.ready() != nil || e.stats.Reserved.Current == e.table.Bytes.Current {
		return false
	}
	_ = e.collect(nil, everyCache)
	_ = e.backing.shrinkUnasked(max(e.stats.Reserved.Current-size, 0), maxBlock)
	e.device.yielded = e.device.yielded || e.stats.Reserved.Current < before
	return e.stats.Reserved.Current < before
}

// spareForSibling takes the lock.
func (e *engine) spareForSibling() int {
	e.mu.Lock()
	defer e.mu.Unlock()
	spare := e.onItsWayBack()
	if e.ready() != nil {
		return spare
	}
	now := e.snapshot(nil, 0)
	spare += now.Cached - now.Fragmented
	pending := 0
	for b, f := range e.pending.All() {
		if !f.Held() {
			pending += e.table.At(b.id).Size
		}
	}
	if pending > 0 { // those blocks may be all that keeps the others in place
		spare += pending + now.Fragmented
	}
	return spare
}

// onItsWayBack returns the bytes of the chunks and pieces that the pool has begun to give back.
func (e *engine) onItsWayBack() int {
	return e.calls.outgoing + e.stats.Pending - e.active.bytes.pending
}

// trimForSibling takes the lock.
func (e *engine) trimForSibling(ctx context.Context, size int) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	keep := max(e.stats.Reserved.Current-size, 0)
	e.device.yielded = true
	err := e.trimOwn(ctx, keep)
	// Another goroutine may be giving back the very memory that was counted as spare.
	for e.stats.Reserved.Current > keep && e.calls.count > 0 && e.onItsWayBack() > 0 {
		if !e.awaitUpstreamCallFor(ctx, upstreamTimeout) {
			break
		}
	}
	return err
}

// couldFit reports whether r would fit if the pool had the device to itself, and no free memory.
func (e *engine) couldFit(r *request) bool {
	live := e.table.Bytes.Current
	if e.unbacked() { // so r is for the live blocks themselves
		live = 0
	}
	return r.size <= min(e.maxSize, e.dev.Info().Memory)-live
}

// shortOfDevice returns how many more free bytes the device needs for the pool to take size bytes and leave kept free.
func (e *engine) shortOfDevice(size, kept int) int {
	if size = min(units.RoundUp(size, chunkUnit), e.maxSize-e.stats.Reserved.Current); size <= 0 {
		return 0
	}
	return max(size+e.calls.incoming+max(kept, e.opts.Headroom-e.device.barred)-e.deviceFree(), 0)
}

// spareMargin asks the siblings for their idle memory if growing by size bytes for r would take some of the device's
// margin, which is for kernels and other libraries.
func (e *engine) spareMargin(r *request, size int) error {
	// A pool that needs back what it has given takes the margin, or two that fit together would swap memory for ever.
	if size <= 0 || !e.device.direct || e.device.yielded && e.shortOfDevice(size, 0) == 0 {
		return nil
	}
	freed := false
	if short := e.shortOfDevice(size, e.device.margin); short > 0 && e.couldFit(r) {
		e.unlocked(func() { freed = e.dev.Yield(short, e.reclaimer) })
	}
	if !freed {
		return nil
	}
	e.device.unasked, r.upstreamRefused = maxBlock, false
	return e.askFreeMemory(size)
}

// deviceShortfall returns how many more free bytes on the device would serve r, which has been refused for the given
// cause. That is 0 if it is not the device that is full.
func (e *engine) deviceShortfall(r *request, cause error) int {
	if e.kind != mr.DeviceMemory || e.dev == nil || !e.couldFit(r) {
		return 0
	}
	if below, ok := errors.AsType[*mr.OutOfMemoryError](cause); ok {
		if below.Layer != "device" || below.Wait != nil {
			return 0
		}
		return max(r.size-below.Free, 0) + chunkUnit
	}
	if !errors.Is(cause, errFull) || !e.device.direct && e.opts.Headroom == 0 {
		return 0
	}
	return e.shortOfDevice(r.size, 0)
}

// offerReclaim gives a refusal that has none the wait for the siblings' memory, if they have enough of it. The device
// is so many bytes short of all of r. It releases the lock.
func (e *engine) offerReclaim(refusal *mr.OutOfMemoryError, r *request, short int) {
	refusal.OthersCouldHelp = refusal.OthersCouldHelp || short > 0
	if short == 0 || refusal.Wait != nil || !r.growthFailed {
		return
	}
	now := e.snapshot(nil, 0)
	short = max(short-(now.Cached-now.Fragmented), 1)
	e.unlocked(func() { refusal.Wait = e.dev.ReclaimWaiter(short, e.reclaimer, *refusal) })
}
