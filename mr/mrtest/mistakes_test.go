package mrtest_test

// Each mistake is made on ordinary resources with no set-up, beside a correct program that differs in one step.

import (
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

type resource = mr.MemoryResource[device.Ptr]

const blockSize = 1000

var block = mr.Layout{Size: blockSize}

// A program is a test's use of one resource on two streams.
type program struct {
	*testing.T
	dev      *mr.Device
	gpu      *sim.GPU
	s, other *mr.Stream
	r        resource
	live     []device.Ptr
}

func newProgram(t *testing.T) *program {
	p := &program{T: t}
	p.dev, p.gpu = mrtest.Device(t)
	p.s, p.other = mrtest.Stream(t, p.dev), mrtest.Stream(t, p.dev)
	return p
}

func closed[R io.Closer](p *program, r R) R {
	p.Cleanup(func() { require.NoError(p, r.Close()) })
	return r
}

func (p *program) chunked() *pool.Pool[device.Ptr] {
	return closed(p, must.Get(pool.New(device.New(p.dev), pool.Options{})))
}

func (p *program) paged() *pool.Pool[device.Ptr] {
	return closed(p, must.Get(pool.NewPaged(p.dev, pool.Options{})))
}

func (p *program) caching() *caching.Allocator[device.Ptr] {
	return closed(p, must.Get(caching.New(p.dev, caching.Options{})))
}

func (p *program) private() *pool.Private[device.Ptr] {
	return closed(p, must.Get(pool.NewPrivate(p.paged(), pool.PrivateOptions{})))
}

func (p *program) arena() *pool.Arena[device.Ptr] {
	return closed(p, must.Get(pool.NewArena(p.paged(), 1<<20)))
}

var subAllocators = map[string]func(p *program) resource{
	"chunks":  func(p *program) resource { return p.chunked() },
	"pages":   func(p *program) resource { return p.paged() },
	"caching": func(p *program) resource { return adapt.Limit(p.caching(), 1<<20) },
	"private": func(p *program) resource { return p.private() },
	"arena":   func(p *program) resource { return p.arena() },
	"watched": func(p *program) resource { return mrtest.Watch(p.caching()) },
	"fixed over a pool": func(p *program) resource {
		return closed(p, must.Get(pool.NewFixed(p.chunked(), pool.FixedOptions{BlockSize: 4096})))
	},
}

func (p *program) allocate(s *mr.Stream) device.Ptr {
	p.live = append(p.live, must.Get(p.r.Allocate(block, s)))
	return p.live[len(p.live)-1]
}

func (p *program) free(ptr device.Ptr, s *mr.Stream) {
	p.live = slices.DeleteFunc(p.live, func(live device.Ptr) bool { return live == ptr })
	must.Do(p.r.Deallocate(ptr, block, s))
}

// reuse frees a block and has the resource hand its bytes out again.
func (p *program) reuse(ptr device.Ptr) device.Ptr {
	if p.free(ptr, p.s); len(p.live) == 0 {
		if arena, ok := p.r.(*pool.Arena[device.Ptr]); ok {
			must.Do(arena.Reset(p.s))
		}
	}
	require.Equal(p, ptr, p.allocate(p.s))
	return ptr
}

func (p *program) write(s *mr.Stream, ptr device.Ptr, size int) {
	must.Do(p.gpu.Launch(s.Handle(), sim.Kernel{Writes: []sim.Range{sim.RangeOf(ptr, size)}}))
}

func (p *program) read(s *mr.Stream, ptr device.Ptr, size int) {
	must.Do(p.gpu.Launch(s.Handle(), sim.Kernel{Reads: []sim.Range{sim.RangeOf(ptr, size)}}))
}

func (p *program) capture(record func()) *mr.Graph {
	return closed(p, must.Get(p.s.Capture(func() error { record(); return nil })))
}

// finish frees what is left, and returns the reports.
func (p *program) finish() error {
	p.gpu.ReleaseAll()
	must.Do(p.dev.Synchronize(p.Context()))
	for len(p.live) > 0 {
		p.free(p.live[0], nil)
	}
	return p.gpu.TakeErr()
}

// A mistake is a program that is wrong if asked to be, and the start of its report.
type mistake struct {
	report string
	run    func(p *program, wrong bool)
}

func (m mistake) check(t *testing.T, build func(*program) resource) {
	for _, wrong := range []bool{false, true} {
		p := newProgram(t)
		if build != nil {
			p.r = build(p)
		}
		m.run(p, wrong)
		if err := p.finish(); wrong {
			require.Error(t, err)
			require.Regexp(t, `^sim: `+m.report+`(?s:.*) at \S+_test.go:`, err.Error())
		} else {
			require.NoError(t, err)
		}
	}
}

func choose[T any](wrong bool, ifWrong, ifRight T) T {
	if wrong {
		return ifWrong
	}
	return ifRight
}

var blockMistakes = map[string]mistake{
	"a launch after the free": {"use after free", func(p *program, wrong bool) {
		x := p.allocate(p.s)
		if wrong {
			p.free(x, p.s)
		}
		p.write(p.s, x, blockSize)
	}},
	"a write past the end": {"out of bounds", func(p *program, wrong bool) {
		p.write(p.s, p.allocate(p.s), choose(wrong, blockSize+10, blockSize))
	}},
	"a write of the element after the last": {"out of bounds", func(p *program, wrong bool) {
		p.write(p.s, p.allocate(p.s)+choose[device.Ptr](wrong, blockSize, blockSize-4), 4)
	}},
	"a free that does not follow another stream's use": {"free under queued work", func(p *program, wrong bool) {
		b := must.Get(mr.Make[byte](p.r, blockSize, p.s))
		p.write(p.other, b.Ptr(), blockSize)
		if !wrong {
			must.Do(b.UseOn(p.other))
		}
		must.Do(b.Free())
	}},
	"a free on a stream that has not waited for the allocation": {"free under", func(p *program, wrong bool) {
		p.gpu.Hold(p.s.Handle())
		x := p.allocate(p.s)
		if !wrong {
			must.Do(p.other.WaitStream(p.s))
		}
		p.free(x, p.other)
	}},
	"a use on a stream that has not waited for the allocation": {"race", func(p *program, wrong bool) {
		p.gpu.Hold(p.s.Handle())
		x := p.allocate(p.s)
		if !wrong {
			must.Do(p.other.WaitStream(p.s))
		}
		p.write(p.other, x, blockSize)
	}},
	"a read of what only the last owner wrote": {"uninitialized read", func(p *program, wrong bool) {
		x := p.allocate(p.s)
		p.write(p.s, x, blockSize)
		p.write(p.s, p.reuse(x), choose(wrong, blockSize-1, blockSize))
		p.read(p.s, x, blockSize)
	}},
	"a read of a copy of what nobody wrote": {"uninitialized read", func(p *program, wrong bool) {
		x, y := p.allocate(p.s), p.allocate(p.s)
		p.write(p.s, x, 100)
		p.write(p.s, y, blockSize)
		must.Do(p.dev.Driver().Copy(driver.Addr(y+10), driver.Addr(x), 500, p.s.Handle()))
		p.read(p.s, y, choose(wrong, 111, 110))
	}},
	"a graph that outlives its block": {"use after free", func(p *program, wrong bool) {
		x := p.allocate(p.s)
		graph := p.capture(func() { p.write(p.s, x, blockSize) })
		if wrong {
			p.free(x, p.s)
		}
		must.Do(graph.Launch(p.s))
	}},
	"a graph whose block has a new owner": {"use after free", func(p *program, wrong bool) {
		x := p.allocate(p.s)
		graph := p.capture(func() { p.write(p.s, x, blockSize) })
		if wrong {
			p.reuse(x)
		}
		must.Do(graph.Launch(p.s))
	}},
}

func TestMistakesWithBlocksAreReportedWithNoSetUp(t *testing.T) {
	for name, m := range blockMistakes {
		for resourceName, build := range subAllocators {
			t.Run(name+"/"+resourceName, func(t *testing.T) { m.check(t, build) })
		}
	}
}

var otherMistakes = map[string]mistake{
	"a write past the end of the driver's own block": {"out of bounds", func(p *program, wrong bool) {
		p.r = device.New(p.dev)
		p.write(p.s, p.allocate(p.s), choose(wrong, blockSize+1, blockSize))
	}},
	"another library captures our stream": {"use after free", func(p *program, wrong bool) {
		p.r = p.caching()
		x, capturer := p.allocate(p.s), p.dev.Driver().(driver.Capturer)
		must.Do(capturer.BeginCapture(p.s.Handle()))
		if p.write(p.s, x, blockSize); wrong {
			p.reuse(x)
		}
		graph := must.Get(capturer.EndCapture(p.s.Handle()))
		must.Do(errors.Join(capturer.Launch(graph, p.s.Handle()), capturer.DestroyGraph(graph)))
	}},
	"one of two streams is declared": {"free under queued work", func(p *program, wrong bool) {
		cache, third := p.caching(), mrtest.Stream(p, p.dev)
		p.r = mrtest.Watch(cache)
		x := p.allocate(p.s)
		p.write(p.other, x, 100)
		p.write(third, x+100, 100)
		must.Do(errors.Join(cache.UseOn(x, p.other), cache.UseOn(x, choose(wrong, nil, third))))
		p.free(x, p.s)
	}},
	"a use while the free is put off": {"use after free", func(p *program, wrong bool) {
		p.r = closed(p, adapt.StreamOrdered(device.New(p.dev)))
		p.gpu.Hold(p.s.Handle())
		x := p.allocate(p.s)
		if wrong {
			p.free(x, p.s)
		}
		p.write(p.s, x, blockSize)
	}},
	"a use after a reset": {"use after free", func(p *program, wrong bool) {
		arena := p.arena()
		x := must.Get(mrtest.Watch(arena).Allocate(block, p.s))
		p.write(p.s, x, blockSize)
		if must.Do(arena.Reset(p.other)); wrong {
			p.write(p.s, x, blockSize)
		}
	}},
	"a reset under a stream that the arena does not know": {"free under .* freed at", func(p *program, wrong bool) {
		arena := p.arena()
		p.write(p.other, must.Get(arena.Allocate(block, p.s)), blockSize)
		must.Do(arena.Reset(choose(wrong, p.s, p.other)))
	}},
	"a use of what a shrink gave back": {"use after free", func(p *program, wrong bool) {
		b := must.Get(mr.MakeGrowable[byte](p.Context(), p.paged(), 100, 1<<30, p.s))
		must.Do(errors.Join(b.Resize(p.Context(), 4096, p.s), b.Resize(p.Context(), 1024, p.s)))
		p.write(p.s, b.Ptr()+choose[device.Ptr](wrong, 2048, 0), 1024)
		must.Do(b.Free())
	}},
	"a use of a block that a restore has ended": {"use after free", func(p *program, wrong bool) {
		private := p.private()
		p.r = private
		kept := p.allocate(p.s)
		checkpoint, later := must.Get(private.Checkpoint()), must.Get(private.Allocate(block, p.s))
		p.write(p.s, kept, blockSize)
		_, _, err := private.Restore(checkpoint, p.s)
		must.Do(err)
		p.read(p.s, choose(wrong, later, kept), blockSize)
	}},
}

func TestOtherMistakesAreReported(t *testing.T) {
	for name, m := range otherMistakes {
		t.Run(name, func(t *testing.T) { m.check(t, nil) })
	}
}

func TestAKernelMayDeclareAPitchedBufferAsOneRange(t *testing.T) {
	p := newProgram(t)
	p.r = p.paged()
	x, shape := p.allocate(p.s), driver.Rows{Width: 90, Height: 10, DstPitch: 100, SrcPitch: 90}
	must.Do(p.dev.Driver().(driver.PitchedCopier).WritePitched(driver.Addr(x), make([]byte, 900), shape))
	p.read(p.s, x, blockSize)
	require.NoError(t, p.finish())
}

func TestAGraphMayOutlastAShrinkToNothing(t *testing.T) {
	for _, build := range []string{"pages", "watched"} {
		p := newProgram(t)
		b := must.Get(mr.MakeGrowable[byte](t.Context(), subAllocators[build](p), blockSize, 1<<30, p.s))
		graph := p.capture(func() { p.write(p.s, b.Ptr(), blockSize) })
		must.Do(errors.Join(b.Resize(t.Context(), 0, p.s), b.Resize(t.Context(), blockSize, p.s)))
		require.NoError(t, errors.Join(graph.Launch(p.s), b.Free(), graph.Close(), p.finish()))
	}
}

func TestAnArenaKeepsWhatItsUpstreamWrote(t *testing.T) {
	p := newProgram(t)
	p.r = closed(p, must.Get(pool.NewArena(adapt.Zero(p.paged()), 1<<20)))
	p.read(p.s, p.allocate(p.s), blockSize)
	require.NoError(t, p.finish())
}

func TestTheDetectorChangesNeitherPlacementNorDriverCalls(t *testing.T) {
	run := func(races bool) (addrs []device.Ptr, calls int) {
		gpu := sim.New(sim.Config{Races: races})
		dev := must.Get(mr.OpenDriver(gpu, 0))
		defer dev.Close()
		cache, streams := must.Get(caching.New(dev, caching.Options{})), make([]*mr.Stream, 3)
		defer cache.Close()
		for i := range streams {
			streams[i] = must.Get(dev.NewStream())
		}
		var live [7]*mr.Buffer[byte, device.Ptr]
		for i := range 300 {
			must.Do(live[i%7].Free())
			live[i%7] = must.Get(mr.Make[byte](cache, 1+i*i*7919%(3<<20), streams[i%3]))
			must.Do(live[i%7].UseOn(streams[i%2]))
			addrs = append(addrs, live[i%7].Ptr())
		}
		for _, b := range live {
			must.Do(b.Free())
		}
		require.NoError(t, gpu.Err())
		return addrs, gpu.Calls()
	}
	plainAddrs, plainCalls := run(false)
	addrs, calls := run(true)
	require.Equal(t, plainAddrs, addrs)
	require.Equal(t, plainCalls, calls)
}
