package mrtest

// The rules about how layers fit together.

import (
	"context"
	"io"

	"github.com/gpumr/gpumr/mr"
)

func freeOnClosedStream[P mr.Pointer](c *trial[P]) {
	s := c.stream(c.dev)
	x := c.take(c.large(), s, 0xAA)
	defer c.upstream.exhaust()()
	c.must(s.Close(), "closing a stream")
	c.must(c.r.Deallocate(x.ptr, x.Layout, s), "freeing on a closed stream")
	heir := c.stream(c.dev) // which may get the same handle
	taken, _ := c.takeWhatIsLeft(heir, 0xBB)
	c.sync(s, heir)
	c.finish(taken...)
}

func closeUnderLiveBlock[P mr.Pointer](c *trial[P]) {
	closer, ok := c.top.(io.Closer)
	if !ok {
		return
	}
	x := c.take(c.large(), c.a, 0xAA)
	if c.has(Arena) {
		c.finish(x)
		c.must(closer.Close(), "Close")
	} else {
		err := closer.Close()
		if _, knowsBlocks := c.top.(mr.Finder[P]); knowsBlocks && err == nil {
			c.failf("Close did not report a live block")
		}
		c.finish(x)
		c.mayRepeat = err != nil
	}
	if c.upstream.closed.Load() {
		c.failf("Close closed the upstream")
	}
}

func abilitiesPassThrough[P mr.Pointer](c *trial[P]) {
	if want := mr.DeviceOf(c.upstream.base); want != nil && !want.Same(mr.DeviceOf(c.r)) {
		c.failf("DeviceOf gave %v, and not %v", mr.DeviceOf(c.r), want)
	}
	first := c.take(c.layout(300, 0), c.a, 0x11) // so that the next lies inside any chunk
	x := c.take(c.layout(1000, 512), c.a, 0xAA)
	_, baseFinds := mr.As[mr.Finder[P]](c.upstream.base)
	for _, p := range []P{x.ptr, x.ptr + P(x.Size-1)} {
		switch got, found := mr.Lookup(c.r, p); {
		case c.has(Arena):
		case found && (got.Ptr != x.ptr || !got.Layout.Matches(x.Layout)):
			c.failf("Lookup of %#x gave %+v at %#x, and not %+v at %#x",
				uintptr(p), got.Layout, uintptr(got.Ptr), x.Layout, uintptr(x.ptr))
		case !found && baseFinds && c.upstream.used():
			c.failf("Lookup did not find the live %v", x)
		}
	}
	_, baseCounts := mr.StatsOf(c.upstream.base)
	switch stats, found := mr.StatsOf(c.r); {
	case found && stats.Live.Current < x.Size:
		c.failf("StatsOf shows %d live bytes, with %v live", stats.Live.Current, x)
	case !found && baseCounts && c.upstream.used():
		c.failf("StatsOf does not find the upstream's figures")
	}
	c.must(mr.Trim(context.Background(), c.r, 0), "Trim")
	if c.upstream.used() && !c.upstream.trimmed.Load() {
		c.failf("Trim did not reach the upstream")
	}
	c.finish(first, x)
}

func upstreamMayCallBack[P mr.Pointer](c *trial[P]) {
	x := c.take(c.layout(1000, 0), nil, 0xAA)
	callBack := func() {
		mr.StatsOf(c.r)
		mr.Lookup(c.r, x.ptr)
		// Whether these work is for other rules. Here they only have to return.
		if p, err := c.r.Allocate(x.Layout, nil); err == nil {
			_ = c.r.Deallocate(p, x.Layout, nil)
		}
	}
	defer c.upstream.callBack.Store(nil)
	c.upstream.callBack.Store(&callBack)
	var taken []block[P]
	c.must(c.await(start(func() error {
		// Until the resource has gone to its upstream.
		for len(taken) < 12 && c.upstream.callBack.Load() != nil {
			b, err := c.tryTake(c.large(), nil, 0xBB)
			if err != nil {
				return err
			}
			taken = append(taken, b)
		}
		c.upstream.callBack.Store(&callBack)
		for _, b := range taken {
			if err := c.r.Deallocate(b.ptr, b.Layout, nil); err != nil {
				return err
			}
		}
		return mr.Trim(context.Background(), c.r, 0)
	}), "a call whose upstream called back into the resource"), "with an upstream that calls back")
	c.upstream.callBack.Store(nil)
	c.finish(x)
}
