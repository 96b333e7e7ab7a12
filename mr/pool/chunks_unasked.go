package pool

// A pool over chunks gives some back of its own accord, in the course of an allocation: those that rising sizes have
// made useless, and any idle ones when it is over its soft limit or full.
//
// On CUDA and HIP the driver's free waits for the whole device, which Allocate must not. There a request frees chunks
// only if the device has no work. Otherwise a goroutine does so, after the work that is queued.

import (
	"context"
	"time"
)

// tidy gives back the free chunks that are too small for r, if the pool would otherwise grow to half as much again as
// was ever live. A chunk that fits r can do their work too, so a loop loses chunks only while it settles.
func (c *chunks) tidy(r *request) error {
	needed := max(c.stats.Allocated.Peak, c.table.Bytes.Peak, c.table.Bytes.Current+r.size)
	excess := c.stats.Reserved.Current + r.size - needed
	if excess <= needed/2+8*chunkUnit || c.usedByGraphs() || c.private != nil && c.private.checkpointed {
		return nil
	}
	free := 0
	for _, ch := range c.list {
		if ch.layout.Size < r.size && c.isFree(ch) {
			free += ch.layout.Size
		}
	}
	if free < excess/2 { // too little to be worth the calls
		return nil
	}
	r.fenceErr = c.collect(nil, r.reach)
	_ = c.shrinkUnasked(0, r.size) // the request does not depend on it, and the next trim meets the failure again
	return nil
}

// isFree reports whether a chunk has only free blocks, idle or not.
func (c *chunks) isFree(ch *chunk) bool {
	for id := range c.table.Blocks(ch.segment) {
		if !c.table.At(id).Owner.Free() {
			return false
		}
	}
	return true
}

// unseenWorkTimeout ends a request's wait for frees that turn out to wait for work: that of another library's streams,
// or work that was queued a moment too late to be seen.
const unseenWorkTimeout = 250 * time.Millisecond

func (c *chunks) shrinkUnasked(keep, size int) error {
	if !c.calls.freeWaits {
		return c.shrinkBelow(context.Background(), keep, size)
	}
	if !c.shrinkIfDeviceIsIdle(keep, size) && c.stopShrinking == nil && !c.closed {
		c.shrinkAfterQueuedWork(keep, size)
	}
	return nil
}

// shrinkIfDeviceIsIdle is shrinkBelow for frees that wait for the device. It reports false if work is in their way.
func (c *chunks) shrinkIfDeviceIsIdle(keep, size int) bool {
	if c.stats.Reserved.Current <= keep || !c.anyIdle(size) {
		return true
	}
	idle := false
	if c.stopShrinking == nil && c.calls.outgoing == 0 { // else an earlier free is still waiting
		ended, cancel := context.WithCancel(context.Background())
		cancel()
		c.unlocked(func() { idle = c.dev.AwaitIdle(ended) == nil })
	}
	if idle {
		ctx, cancel := context.WithTimeout(context.Background(), unseenWorkTimeout)
		defer cancel()
		_ = c.shrinkHeeding(ctx, keep, size) // the request does not depend on it, and the next trim meets it again
	}
	return idle
}

// shrinkAfterQueuedWork starts a goroutine that calls shrinkBelow once the work that is queued now has finished.
func (c *chunks) shrinkAfterQueuedWork(keep, size int) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	c.stopShrinking = func() {
		cancel()
		<-done
	}
	go func() {
		defer close(done)
		defer cancel()
		err := c.dev.AwaitIdle(ctx)
		c.mu.Lock()
		defer c.mu.Unlock()
		if err == nil {
			_ = c.shrinkBelow(ctx, keep, size) // there is no caller to tell, and the next trim meets it again
		}
		c.stopShrinking = nil
	}()
}

func (c *chunks) stop() {
	if stop := c.stopShrinking; stop != nil {
		c.unlocked(stop)
	}
}
