package mrtest

// The rules about bad input and failure.

import (
	"errors"
	"fmt"
	"math"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func emptyBlocks[P mr.Pointer](c *trial[P]) {
	for _, s := range []*mr.Stream{c.a, nil} {
		if p, err := c.r.Allocate(mr.Layout{}, s); p != 0 || err != nil {
			c.failf("size 0 gave %#x and %v, and not the zero pointer with no error", uintptr(p), err)
		}
		c.must(c.r.Deallocate(0, mr.Layout{}, s), "freeing the block of size 0")
	}
}

func badLayouts[P mr.Pointer](c *trial[P]) {
	size := c.layout(1000, 0).Size
	for _, l := range []mr.Layout{
		{Size: -1}, {Size: math.MinInt}, {Size: math.MaxInt}, {Size: math.MaxInt - 100, Align: 1},
		{Size: size, Align: 3}, {Size: size, Align: 768}, {Size: size, Align: -8}, {Size: size, Align: math.MinInt},
	} {
		_, err := c.r.Allocate(l, c.a)
		c.wantError(err, mr.ErrInvalidLayout, fmt.Sprintf("allocating %+v", l))
	}
}

func alignments[P mr.Pointer](c *trial[P]) {
	var live []block[P]
	for i, align := range []int{0, 1, 64, 0, 512, 4096, 8, largestAlign, largestAlign} {
		live = append(live, c.take(c.layout(1000, align), c.a, byte(i+1)))
	}
	c.finish(live...)
}

// losesNothing checks that live blocks, figures and quotas are the same after provoke, which makes requests fail.
func (c *trial[P]) losesNothing(provoke func()) {
	c.t.Helper()
	x := c.take(c.layout(1000, 0), c.a, 0xAA)
	c.sync(c.a)
	before, _ := mr.StatsOf(c.r)
	provoke()
	if after, _ := mr.StatsOf(c.r); after.Live.Current != before.Live.Current {
		c.failf("live bytes went from %d to %d through failed calls", before.Live.Current, after.Live.Current)
	}
	y, err := c.tryTake(c.large(), c.a, 0xBB)
	c.must(err, "allocating after failed calls")
	c.finish(x, y)
}

// failOften asks for large blocks until many requests have failed, or a few have succeeded. It returns the last error,
// and a function that frees what it got.
func (c *trial[P]) failOften() (freeAll func(), last error) {
	// Enough for a limit that keeps the quota of each to run out, at up to 1 GiB.
	const failures, successes = 4096, 10
	var got []block[P]
	for n := 0; n < failures && len(got) < successes; n++ {
		if p, err := c.r.Allocate(c.large(), nil); err != nil {
			last = err
		} else {
			got = append(got, block[P]{ptr: p, Layout: c.large()})
		}
	}
	return func() {
		for _, b := range got {
			c.free(b, nil)
		}
	}, last
}

// refusesTheImpossible spares a given device. Any resource may pass the request on to managed or pinned memory, which a
// real driver may try to find in the host's RAM, and take the machine down.
func refusesTheImpossible[P mr.Pointer](c *trial[P]) {
	c.t.Helper()
	if c.Device != nil {
		return
	}
	_, err := c.r.Allocate(mr.Layout{Size: 1 << 60}, c.a)
	if c.MaxSize == 0 || err == nil { // else it may say that the size is not its kind
		c.wantError(err, mr.ErrOutOfMemory, "allocating 2^60 bytes")
	}
}

func refusalsLoseNothing[P mr.Pointer](c *trial[P]) {
	c.losesNothing(func() {
		refusesTheImpossible(c)
		if c.has(Arena) {
			return // whose figures need not fall with a free
		}
		lift := c.upstream.exhaust()
		freeAll, err := c.failOften()
		lift()
		if err != nil {
			c.wantError(err, mr.ErrOutOfMemory, "allocating from a full upstream")
		}
		freeAll()
	})
}

func faultsLoseNothing[P mr.Pointer](c *trial[P]) {
	if c.other == nil || c.has(Arena) { // a given device may be in use by others
		return
	}
	c.losesNothing(func() {
		// Only calls that acquire: a resource can hardly undo its work while every call fails.
		var clears []func()
		for _, call := range []sim.Call{sim.CallAlloc, sim.CallAllocAsync, sim.CallMap} {
			clears = append(clears, c.gpu.Inject(sim.Fault{Call: call, Sticky: true, Err: errInjected}))
		}
		freeAll, _ := c.failOften()
		for _, clear := range clears {
			clear()
		}
		freeAll()
	})
}

var errInjected = errors.New("a fault injected by mrtest")

func badFrees[P mr.Pointer](c *trial[P]) {
	if c.has(Trusting | Arena) {
		return
	}
	refuses := func(p P, l mr.Layout, what string) {
		c.t.Helper()
		err := c.r.Deallocate(p, l, c.a)
		if !errors.Is(err, mr.ErrInvalidLayout) {
			c.wantError(err, mr.ErrInvalidPointer, what)
		}
	}
	x := c.take(c.layout(4096, 0), c.a, 0xAA)
	c.losesNothing(func() {
		refuses(x.ptr^1<<45, x.Layout, "freeing a foreign pointer")
		refuses(0, x.Layout, "freeing the zero pointer with a size")
		refuses(x.ptr+P(max(x.Size/2, 1)), x.Layout, "freeing an interior pointer")
		refuses(x.ptr, mr.Layout{Size: x.Size * 2, Align: x.Align}, "freeing with another size")
		refuses(x.ptr, mr.Layout{Size: x.Size, Align: x.Alignment() * 16}, "freeing with another alignment")
	})
	c.finish(x)
	refuses(x.ptr, x.Layout, "a second free")
}
