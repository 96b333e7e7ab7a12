package torture

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime/debug"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// A worker is a goroutine of the soak, with streams and blocks of its own. It ends its holds before any call that may
// wait, so that workers cannot deadlock.
type worker struct {
	*built
	gpu    *sim.GPU
	mail   chan letter
	random *rand.Rand

	streams  [3]*mr.Stream
	live     []block
	releases []func()
	ops      int // calls that allocate, write, check or free a block, and one for each other move
	failure  error
}

// A letter takes a block to another worker.
type letter struct {
	block
	ready mr.Fence
}

const mostLive = 24

// moves are what a worker can do, with the odds of each.
var moves = spread([]move{
	{440, (*worker).allocate}, {440, (*worker).free}, {40, (*worker).changeStream}, {10, (*worker).send},
	{12, (*worker).receive}, {10, (*worker).hold}, {12, (*worker).release}, {10, (*worker).synchronize},
	{5, (*worker).replaceStream}, {4, (*worker).shareBuffer}, {2, (*worker).capture}, {1, (*worker).trim},
	{6, (*worker).resize}, {3, (*worker).growBuffer},
})

type move struct {
	odds int
	make func(*worker)
}

func spread(moves []move) (all []func(*worker)) {
	for _, m := range moves {
		for range m.odds {
			all = append(all, m.make)
		}
	}
	return all
}

func (w *worker) ok(errs ...error) bool {
	for _, err := range errs {
		if err != nil && w.failure == nil {
			w.failure = fmt.Errorf("%w\n%s", err, debug.Stack())
		}
	}
	return w.failure == nil
}

// granted is ok for an allocation, which may be refused.
func (w *worker) granted(err error) bool { return !errors.Is(err, mr.ErrOutOfMemory) && w.ok(err) }

func (w *worker) work(ops int) {
	defer w.release()
	for i := range w.streams {
		w.open(i)
	}
	for w.ops = 0; w.ops < ops && w.failure == nil; w.ops++ {
		moves[w.random.IntN(len(moves))](w)
	}
}

// finish frees all that the worker has or could receive, and closes its streams.
func (w *worker) finish() {
	for w.failure == nil && len(w.live)+len(w.mail) > 0 {
		w.receive()
		w.free()
	}
	for _, s := range w.streams {
		w.ok(s.Close())
	}
}

func (w *worker) open(i int) {
	var err error
	w.streams[i], err = w.dev.NewStream()
	w.ok(err)
}

func (w *worker) anyStream() *mr.Stream { return w.streams[w.random.IntN(len(w.streams))] }

func (w *worker) value() byte { return byte(1 + w.random.IntN(255)) }

func (w *worker) layout() (l mr.Layout) {
	switch w.random.IntN(16) {
	case 0:
		l.Size = 1 + w.random.IntN(4*w.unit)
	case 1, 2:
		l.Size = w.unit >> w.random.IntN(3)
	case 3:
		l = mr.Layout{Size: 1 + w.random.IntN(4096), Align: 1 << w.random.IntN(13)}
	default:
		l.Size = 1 + w.random.IntN(w.unit>>w.random.IntN(10))
	}
	return l
}

// takeLive removes a random block from the live ones, and returns it.
func (w *worker) takeLive() (b block, ok bool) {
	if len(w.live) == 0 {
		return b, false
	}
	i, last := w.random.IntN(len(w.live)), len(w.live)-1
	b, w.live[i], w.live[last] = w.live[i], w.live[last], block{}
	w.live = w.live[:last]
	return b, true
}

func (w *worker) allocate() {
	if len(w.live) >= mostLive {
		w.free()
		return
	}
	b, s := block{Block: mr.Block[device.Ptr]{Layout: w.layout()}}, w.anyStream()
	var err error
	switch w.random.IntN(32) {
	case 0:
		b.Ptr, err = w.Allocate(b.Layout, nil)
	case 1:
		w.release()
		b.Ptr, err = mr.AllocateContext(context.Background(), w.resource, b.Layout, s)
	default:
		b.Ptr, err = w.Allocate(b.Layout, s)
	}
	if w.granted(err) && w.ok(b.write(w.value(), s)) {
		w.live = append(w.live, b)
		w.ops++
	}
}

func (w *worker) free() {
	b, ok := w.takeLive()
	if !ok {
		w.allocate()
		return
	}
	if !b.stream.Closed() {
		w.ok(b.check(w.gpu, b.stream))
		w.ops++
	}
	if w.random.IntN(64) == 0 {
		w.release()
		w.ok(b.stream.Synchronize(context.Background()))
		b.stream = nil
	}
	w.ok(w.Deallocate(b.Ptr, b.Layout, b.stream))
}

func (w *worker) changeStream() {
	if b, ok := w.takeLive(); ok {
		s := w.anyStream()
		w.ok(s.WaitStream(b.stream), b.check(w.gpu, s), b.write(w.value(), s))
		w.live = append(w.live, b)
	}
}

func (w *worker) send() {
	b, ok := w.takeLive()
	if !ok {
		return
	}
	ready, err := b.stream.Fence()
	w.ok(err)
	select {
	case w.mail <- letter{b, ready}:
	default:
		w.live = append(w.live, b)
	}
}

func (w *worker) receive() {
	select {
	case l := <-w.mail:
		l.stream = w.anyStream()
		w.ok(l.stream.WaitFor(l.ready))
		w.live = append(w.live, l.block)
	default:
	}
}

func (w *worker) hold() {
	if !w.blocks {
		w.releases = append(w.releases, w.gpu.Hold(w.anyStream().Handle()))
	}
}

func (w *worker) release() {
	for _, release := range w.releases {
		release()
	}
	w.releases = nil
}

func (w *worker) synchronize() {
	w.release()
	w.ok(w.anyStream().Synchronize(context.Background()))
}

// replaceStream closes a stream, held or not. Its blocks are freed on it later.
func (w *worker) replaceStream() {
	i := w.random.IntN(len(w.streams))
	w.ok(w.streams[i].Close())
	w.open(i)
}

func (w *worker) trim() {
	w.release()
	w.ok(mr.Trim(context.Background(), w.resource, w.random.IntN(4)*w.unit), w.dev.Synchronize(context.Background()))
}

// shareBuffer frees a buffer while a second stream has yet to read it.
func (w *worker) shareBuffer() {
	w.release()
	home, other, value := w.anyStream(), w.anyStream(), w.value()
	buf, err := mr.Make[byte](w.resource, w.layout().Size, home)
	if !w.granted(err) {
		return
	}
	w.hold()
	b := block{Block: mr.Block[device.Ptr]{Ptr: buf.Ptr(), Layout: mr.Layout{Size: buf.Size()}}, value: value}
	w.ok(buf.Fill(value, home), other.WaitStream(home), buf.UseOn(other), b.check(w.gpu, other), buf.Free())
}

// resize grows or shrinks a block where it lies, if the stack can.
func (w *worker) resize() {
	b, ok := w.takeLive()
	if !ok {
		return
	}
	s, size := w.anyStream(), w.layout().Size
	w.ok(s.WaitStream(b.stream))
	b.stream = s
	if err := mr.Resize(w.resource, b.Ptr, b.Layout, size, s); !errors.Is(err, mr.ErrUnsupported) && w.granted(err) {
		b.Layout.Size = min(b.Layout.Size, size)
		w.ok(b.check(w.gpu, s))
		b.Layout.Size = size
		w.ok(b.write(w.value(), s))
	}
	w.live = append(w.live, b)
}

// growBuffer takes a growable buffer through a few lengths, while a second stream has yet to read each.
func (w *worker) growBuffer() {
	w.release()
	ctx, home, other := context.Background(), w.anyStream(), w.anyStream()
	buf, err := mr.MakeGrowable[byte](ctx, w.resource, 0, 4*w.unit, home)
	if errors.Is(err, mr.ErrUnsupported) || !w.granted(err) {
		return
	}
	for range 3 {
		size := w.layout().Size
		if size > buf.Len() { // which may wait
			w.release()
		}
		if !w.granted(buf.Resize(ctx, size, home)) {
			break
		}
		b := block{Block: mr.Block[device.Ptr]{Ptr: buf.Ptr(), Layout: mr.Layout{Size: size}}, value: w.value()}
		w.ok(home.WaitStream(other), buf.Fill(b.value, home), other.WaitStream(home))
		w.hold()
		w.ok(buf.UseOn(other), b.check(w.gpu, other))
	}
	w.ok(buf.Free())
}

// capture records a graph that uses scratch from a private pool, and checks and frees an ordinary block.
func (w *worker) capture() {
	private, err := pool.NewPrivate(w.resource, pool.PrivateOptions{})
	if !w.ok(err) {
		return
	}
	s, scratch := w.anyStream(), mrtest.Watch(private, w.traits)
	var input block
	if !w.blocks {
		input, _ = w.takeLive()
		w.ok(s.WaitStream(input.stream))
	}
	graph, err := s.Capture(func() error {
		for range 3 {
			b := block{Block: mr.Block[device.Ptr]{Layout: w.layout()}}
			if b.Ptr, err = scratch.Allocate(b.Layout, s); w.granted(err) {
				w.ok(b.write(w.value(), s), b.check(w.gpu, s), scratch.Deallocate(b.Ptr, b.Layout, s))
			}
		}
		if input.Ptr == 0 {
			return nil
		}
		return errors.Join(input.check(w.gpu, s), w.Deallocate(input.Ptr, input.Layout, s))
	})
	if !w.ok(err) {
		return
	}
	w.ok(graph.Launch(s))
	w.allocate()
	w.ok(graph.Launch(s), graph.Close())
	w.release()
	w.ok(private.Close())
}
