package torture

import (
	"context"
	"errors"
	"testing"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func stacksOf(config sim.Config, layers ...string) (stacks []stack) {
	for _, l := range layers {
		stacks = append(stacks, stack{l, config})
	}
	return stacks
}

func sweepEach(t *testing.T, workload func(*trial), groups ...[]stack) {
	t.Parallel()
	for _, group := range groups {
		for _, st := range group {
			t.Run(st.String(), func(t *testing.T) { sweep(t, st, workload) })
		}
	}
}

func TestBlocksSurviveEveryFault(t *testing.T) {
	sweepEach(t, passBlocksAround,
		stacksOf(likeCUDA, "device", "pinned", "managed Steer", "async", "paged", "caching", "Spill",
			"device pool", "pinned pool", "managed pool", "managed scratch", "async pool",
			"device arena", "device fixed", "paged route",
			"device StreamOrdered", "device Guard", "pinned pool Guard", "device Zero", "paged Zero",
			"paged Fallback Retry", "device Limit pool Align Count Observe", "paged Budget Scope"),
		stacksOf(likeHIP, "paged", "caching", "device pool", "device StreamOrdered"),
		stacksOf(sim.Config{FreeWaits: true}, "paged"),
		stacksOf(sim.Config{NoPageAlias: true}, "paged"))
}

func TestGraphsSurviveEveryFault(t *testing.T) {
	sweepEach(t, captureAndLaunch,
		stacksOf(likeCUDA, "device private", "paged private", "device pool", "device StreamOrdered", "device arena"),
		stacksOf(likeHIP, "device pool private"))
}

func TestBuffersSurviveEveryFault(t *testing.T) {
	sweepEach(t, shareBuffers, stacksOf(likeCUDA, "device", "async", "caching", "pinned pool"))
}

func TestMarkedBlocksAndScopesSurviveEveryFault(t *testing.T) {
	sweepEach(t, markAndScope, stacksOf(likeCUDA, "paged MultiStream", "device StreamOrdered"))
}

// streams makes two streams, and reports whether it could.
func (c *trial) streams() (a, b *mr.Stream, ok bool) {
	ok = c.try("making a stream", func() (err error) { a, err = c.dev.NewStream(); return err }) &&
		c.try("making a stream", func() (err error) { b, err = c.dev.NewStream(); return err })
	return a, b, ok
}

// allocate waits for queued work only if it must, and then ends the holds.
func (c *trial) allocate(size int, s *mr.Stream) (*block, error) {
	l := mr.Layout{Size: size}
	p, err := c.Allocate(l, s)
	if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); ok && refusal.Wait != nil {
		c.gpu.ReleaseAll()
		p, err = mr.AllocateContext(context.Background(), c.resource, l, s)
	}
	if err != nil {
		return nil, err
	}
	c.live = append(c.live, &block{Block: mr.Block[device.Ptr]{Ptr: p, Layout: l}})
	return c.live[len(c.live)-1], nil
}

// take returns a block, written on s if there is one, or nil if a lasting fault is in the way.
func (c *trial) take(size int, value byte, s *mr.Stream) (b *block) {
	if c.try("allocating", func() (err error) { b, err = c.allocate(size, s); return err }) && s != nil {
		c.try("writing", func() error { return b.write(value, s) })
	}
	return b
}

func (c *trial) give(b *block, s *mr.Stream) {
	if b != nil {
		c.try("freeing", func() error { return c.free(b, s) })
	}
}

// hold keeps s busy until the next ReleaseAll, unless a free would wait for that.
func (c *trial) hold(s *mr.Stream) {
	if !c.blocks {
		c.gpu.Hold(s.Handle())
	}
}

// passBlocksAround fills a pool, so that it must take a busy stream's memory, move pages or give chunks back.
func passBlocksAround(c *trial) {
	a, b, ok := c.streams()
	if !ok {
		return
	}
	c.take(1000, 1, a)
	x, y := c.take(4*c.unit, 2, a), c.take(c.unit, 3, b)
	c.hold(a)
	c.give(x, a)
	z := c.take(6*c.unit, 4, b)
	c.gpu.ReleaseAll()
	c.take(2000, 0, nil)
	if c.try("ordering the streams", func() error { return a.WaitStream(b) }) {
		c.give(y, a)
	}
	c.try("closing a stream", b.Close)
	c.give(z, b)
	c.try("trimming", func() error { return mr.Trim(context.Background(), c.resource, 0) })
}

// captureAndLaunch frees in a capture that spreads to a second stream and, in a private pool, allocates there too.
func captureAndLaunch(c *trial) {
	a, b, ok := c.streams()
	if !ok {
		return
	}
	c.take(1000, 1, a)
	early := c.take(c.unit, 2, a)
	record := func() error {
		if early != nil {
			if err := c.free(early, a); err != nil {
				return err
			}
			early = nil
		}
		if err := b.WaitStream(a); err != nil {
			return err
		}
		if c.traits == mrtest.ServesGraphs {
			scratch, err := c.allocate(c.unit, b)
			if err != nil {
				return err
			}
			err = scratch.write(3, b)
			scratch.value = 0 // the write is only captured
			if err := errors.Join(err, c.free(scratch, b)); err != nil {
				return err
			}
		}
		return a.WaitStream(b)
	}
	var graph *mr.Graph
	if !c.try("capturing", func() (err error) { graph, err = a.Capture(record); return err }) {
		return
	}
	c.cleanUps = append(c.cleanUps, graph.Close)
	c.hold(b)
	if c.try("ordering the streams", func() error { return b.WaitStream(a) }) {
		c.try("launching", func() error { return graph.Launch(b) })
	}
	c.take(c.unit, 4, a)
}

// shareBuffers uses buffers on two streams, moves one, and frees them with no wait.
func shareBuffers(c *trial) {
	ctx := context.Background()
	a, b, ok := c.streams()
	var from, to *mr.Buffer[uint16, device.Ptr]
	c.cleanUps = append(c.cleanUps, func() error { return errors.Join(from.Free(), to.Free()) })
	var last uint16
	for _, step := range []func() error{
		func() (err error) { from, err = mr.Make[uint16](c.resource, 100, a); return err },
		func() (err error) { to, err = mr.Make[uint16](c.resource, 100, b); return err },
		func() error { return from.Fill(0x0102, a) },
		func() error { return b.WaitStream(a) },
		func() error { c.hold(b); return mr.Copy(to, from, b) },
		func() error { return from.Free() },
		func() error { c.gpu.ReleaseAll(); return to.Resize(ctx, 2000, b) },
		func() (err error) { last, err = to.At(ctx, 99, b); return err },
		func() error { return to.Fill(7, nil) },
	} {
		ok = ok && c.try("using a buffer", step)
	}
	if ok && last != 0x0102 {
		c.must("the copy", errors.New("its last element is wrong"))
	}
}

// markAndScope leaves it to the adaptors to order frees after the uses on a second stream.
func markAndScope(c *trial) {
	a, b, ok := c.streams()
	if !ok {
		return
	}
	ordered, _ := mr.As[*adapt.Ordered[device.Ptr]](c.resource)
	c.resource = mrtest.Watch(ordered)
	c.hold(b)
	x := c.take(6*c.unit, 0, nil)
	if x != nil && c.try("marking", func() error { return ordered.UseOn(x.Ptr, b) }) {
		c.try("writing", func() error { return x.write(1, b) })
		c.give(x, a)
	}
	scope := adapt.NewScope(c.resource, a)
	end := func() error { _, err := scope.End(); return err }
	c.cleanUps = append(c.cleanUps, end)
	y := block{Block: mr.Block[device.Ptr]{Layout: mr.Layout{Size: c.unit}}}
	if c.try("allocating in a scope", func() (err error) { y.Ptr, err = scope.Allocate(y.Layout, b); return err }) {
		c.try("writing", func() error { return y.write(2, b) })
	}
	c.try("ending the scope", end)
	c.take(8*c.unit, 3, a)
}

func TestArenaResetsSurviveEveryFault(t *testing.T) {
	sweepEach(t, func(c *trial) {
		a, b, ok := c.streams()
		if !ok {
			return
		}
		c.hold(a)
		c.take(c.unit, 1, a)
		if c.try("resetting", func() error { return c.reset(b) }) {
			c.live = nil
		}
		c.take(c.unit, 2, b)
	}, stacksOf(likeCUDA, "device arena", "pinned arena"))
}
