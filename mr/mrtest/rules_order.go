package mrtest

// The rules about streams, goroutines and graphs.

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func liveBlocksAreApart[P mr.Pointer](c *trial[P]) {
	var live []block[P]
	streams := []*mr.Stream{c.a, c.b, nil}
	for i, size := range []int{1, 255, 256, 257, 1000, 4096, 5000, 65537, largestSize} {
		b := c.take(c.layout(size, 0), streams[i%len(streams)], byte(i+1))
		for _, other := range live {
			if b.overlaps(other) {
				c.failf("the live blocks of %v and %v overlap", other, b)
			}
		}
		live = append(live, b)
	}
	c.finish(live...)
}

// takeWhatIsLeft asks for a few large blocks on s without blocking, and returns those that it gets.
func (c *trial[P]) takeWhatIsLeft(s *mr.Stream, value byte) (blocks []block[P], refusal error) {
	c.t.Helper()
	const enough = 10 // to use up a chunk of 2 MiB, and reach what was freed
	err := c.await(start(func() error {
		for range enough {
			b, err := c.tryTake(c.large(), s, value)
			if err != nil {
				return err
			}
			blocks = append(blocks, b)
		}
		return nil
	}), "Allocate, with work queued on a stream,")
	if !errors.Is(err, mr.ErrOutOfMemory) {
		c.must(err, "allocating with work queued on a stream")
	}
	return blocks, err
}

// contend frees a block behind held work on stream a, and has s ask for memory when the upstream has none left.
func (c *trial[P]) contend(s *mr.Stream, judge func(freed block[P], taken []block[P], held bool)) {
	c.t.Helper()
	x := c.take(c.large(), c.a, 0xAA)
	defer c.upstream.exhaust()()
	if c.other != nil { // our own simulator; a paged resource has no upstream to exhaust
		defer c.gpu.Inject(sim.Fault{Call: sim.CallNewPage, Sticky: true})()
	}
	held, join := c.freeBehindWork(x, c.a)
	taken, _ := c.takeWhatIsLeft(s, 0xBB)
	judge(x, taken, held)
	join()
	c.finish(taken...)
}

func reuseFollowsEarlierWork[P mr.Pointer](c *trial[P]) {
	streams := []*mr.Stream{c.b, nil}
	if !c.has(Arena) { // which has no room for more
		streams = append(streams, c.a)
	}
	for _, s := range streams {
		// A write that went ahead of the held one is overwritten by it.
		c.contend(s, func(_ block[P], taken []block[P], held bool) {
			if c.gpu == nil && held && s == c.b && len(taken) > 0 { // only the bytes can tell, so let it go ahead
				ctx, cancel := context.WithTimeout(context.Background(), c.grace)
				defer cancel()
				_ = s.Synchronize(ctx) // it times out if the stream waits, as it should
			}
		})
	}
}

func freeOnAnotherStream[P mr.Pointer](c *trial[P]) {
	x := c.take(c.large(), c.a, 0xAA)
	defer c.upstream.exhaust()()
	c.must(c.b.WaitStream(c.a), "ordering two streams")
	_, join := c.freeBehindWork(x, c.b)
	taken, _ := c.takeWhatIsLeft(c.a, 0xBB)
	join()
	c.finish(taken...)
}

func hostMemoryWaitsForCompletion[P mr.Pointer](c *trial[P]) {
	if !c.kind().HostVisible() || c.has(Scratch) {
		return
	}
	c.contend(c.a, func(freed block[P], taken []block[P], held bool) {
		for _, b := range taken {
			if held && b.overlaps(freed) {
				c.failf("%v were handed out while work from before their free was still queued", b)
			}
		}
	})
}

func allocateNeverWaits[P mr.Pointer](c *trial[P]) {
	x := c.take(c.large(), c.a, 0xAA)
	defer c.upstream.exhaust()()
	_, join := c.freeBehindWork(x, c.a)
	taken, err := c.takeWhatIsLeft(nil, 0xBB)
	if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); !ok || refusal.Wait == nil {
		join()
		c.finish(taken...)
		return
	}
	y := block[P]{Layout: c.large(), value: 0xCC}
	result := start(func() (err error) {
		y.ptr, err = mr.AllocateContext(context.Background(), c.r, y.Layout, nil)
		return err
	})
	join()
	c.must(c.await(result, "AllocateContext"), "the refusal said that waiting would help, but AllocateContext gave")
	c.must(c.fill(y, nil), "filling a block")
	c.finish(append(taken, y)...)
}

func anyGoroutine[P mr.Pointer](c *trial[P]) {
	const goroutines, rounds = 4, 25
	var results []<-chan error
	kept := make([]block[P], goroutines) // to be freed by another goroutine
	for g := range goroutines {
		s := c.stream(c.dev)
		results = append(results, start(func() error {
			for round := range rounds {
				b, err := c.tryTake(c.layout(1+round*331, 0), s, byte(g*rounds+round))
				if err != nil {
					return err
				}
				if err := s.Synchronize(context.Background()); err != nil {
					return err
				}
				if kept[g] = b; round < rounds-1 {
					if err := errors.Join(c.verify(b), c.r.Deallocate(b.ptr, b.Layout, s)); err != nil {
						return err
					}
				}
			}
			return nil
		}))
	}
	var err error
	for _, result := range results {
		err = errors.Join(err, c.await(result, "a goroutine that allocates and frees"))
	}
	c.must(err, fmt.Sprintf("with %d goroutines", goroutines))
	c.finish(kept...)
}

func anotherDevice[P mr.Pointer](c *trial[P]) {
	if c.other == nil {
		return
	}
	foreign := c.stream(c.other)
	if c.kind() != mr.DeviceMemory {
		x := c.take(c.large(), foreign, 0xAA)
		defer c.upstream.exhaust()()
		_, join := c.freeBehindWork(x, foreign)
		taken, _ := c.takeWhatIsLeft(c.a, 0xBB)
		join()
		c.sync(foreign)
		c.finish(taken...)
		return
	}
	x := c.take(c.large(), nil, 0xAA)
	_, err := c.r.Allocate(x.Layout, foreign)
	c.wantError(err, mr.ErrWrongDevice, "allocating on another device's stream")
	if !c.has(Arena) { // whose frees may do nothing
		c.wantError(c.r.Deallocate(x.ptr, x.Layout, foreign), mr.ErrWrongDevice, "freeing on another device's stream")
	}
	c.finish(x)
}

func captureHoldsMemory[P mr.Pointer](c *trial[P]) {
	c.free(c.take(c.large(), c.a, 0x11), c.a) // so that there may be a cached block to refuse
	x := c.take(c.large(), c.a, 0xAA)
	defer c.upstream.exhaust()()
	var refusal, freeErr error
	var graph *mr.Graph
	err := c.await(start(func() (err error) {
		graph, err = c.a.Capture(func() error {
			if !c.has(ServesGraphs) {
				_, refusal = c.r.Allocate(c.layout(1, 0), c.a)
			}
			if err := c.fill(x, c.a); err != nil {
				return err
			}
			freeErr = c.r.Deallocate(x.ptr, x.Layout, c.a)
			return nil
		})
		return err
	}), "a capture")
	if errors.Is(err, mr.ErrUnsupported) {
		c.finish(x)
		return
	}
	c.must(err, "a capture with a free in it")
	defer graph.Close()
	if !c.has(ServesGraphs) {
		c.wantError(refusal, mr.ErrCapturing, "allocating on a capturing stream")
	}
	var taken []block[P]
	if errors.Is(freeErr, mr.ErrCapturing) { // a resource that cannot hold the block leaves it live
		taken = append(taken, x)
	} else {
		c.must(freeErr, "freeing on a capturing stream")
	}
	others, _ := c.takeWhatIsLeft(c.b, 0xBB)
	for _, b := range others {
		if b.overlaps(x) {
			c.failf("%v were handed out while a graph that uses them was open", b)
		}
	}
	c.must(graph.Launch(c.a), "launching the graph")
	c.must(graph.Close(), "closing the graph")
	c.finish(append(taken, others...)...)
}
