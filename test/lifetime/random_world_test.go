package lifetime

// This file holds the state of one seed, and the operations on its streams and devices.

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// A world is a simulator with a stack on it, and the model of what the stack has handed out.
type world struct {
	*journal
	random  *rand.Rand
	outside outsider

	gpu         *sim.GPU
	dev, farDev *mr.Device // All memory belongs to dev. Only farDev can be lost.
	near        []*stream  // These are the streams of dev.
	far         *stream    // This is the stream of farDev.
	holds       []hold

	layers []*layer // A layer comes after all that are below it.
	top    *layer
	items  []*item
	graphs []*graph // These are the open ones.

	results     *mr.Buffer[byte, device.Ptr] // Queued reads copy to parts of this buffer.
	resultsUsed int
	lastValue   byte
	captures    int
}

// A stream is an mr.Stream with a name for the log.
type stream struct {
	*mr.Stream
	name string
	lost bool
}

// host stands for the nil stream.
var host = &stream{name: "nil"}

func (s *stream) String() string { return s.name }

// A streamSet lists streams in the order in which they were added.
type streamSet []*stream

func (set *streamSet) add(s *stream) {
	if s != host && !slices.Contains(*set, s) {
		*set = append(*set, s)
	}
}

// A hold keeps a stream or a graph from going on until release is called.
type hold struct {
	name    string
	release func()
}

func newWorld(log *journal, outside outsider) *world {
	w := &world{journal: log, random: rand.New(rand.NewPCG(log.seed, 0)), outside: outside}
	config := sim.Config{
		Races: true, Devices: 2, Granularity: chunkSize, FreeWaits: w.chance(3), NoPageAlias: w.chance(4),
	}
	w.logf("simulate FreeWaits %v, NoPageAlias %v", config.FreeWaits, config.NoPageAlias)
	w.gpu = sim.New(config)
	w.dev, w.farDev = must.Get(mr.OpenDriver(w.gpu, 0)), must.Get(mr.OpenDriver(w.gpu, 1))
	for i := range 3 {
		w.near = append(w.near, &stream{Stream: must.Get(w.dev.NewStream()), name: fmt.Sprint("s", i)})
	}
	w.far = &stream{Stream: must.Get(w.farDev.NewStream()), name: "far"}
	w.results = must.Get(mr.Make[byte](device.New(w.dev), 16<<30, nil)) // Simulated device memory is sparse.
	return w
}

// chance reports true one time in n.
func (w *world) chance(n int) bool { return w.random.IntN(n) == 0 }

func pick[T any](w *world, from ...T) T { return from[w.random.IntN(len(from))] }

// pickWhere returns a random element that matches, or nil if none does.
func pickWhere[T any](w *world, from []*T, matches func(*T) bool) *T {
	matching := slices.DeleteFunc(slices.Clone(from), func(element *T) bool { return !matches(element) })
	if len(matching) == 0 {
		return nil
	}
	return pick(w, matching...)
}

func (w *world) nearStream() *stream { return pick(w, w.near...) }

func (w *world) nearStreamOrHost() *stream {
	if w.chance(8) {
		return host
	}
	return w.nearStream()
}

// streamFor draws a stream that may use the memory of l. Managed and pinned memory serve the other device too.
func (w *world) streamFor(l *layer) *stream {
	if w.chance(6) && l.kind().HostVisible() && !w.far.lost {
		return w.far
	}
	return w.nearStreamOrHost()
}

// order makes s wait for the work queued so far on the other streams. For the nil stream, the caller waits.
func (w *world) order(s *stream, after ...*stream) {
	for _, other := range after {
		switch {
		case other == s || other == host || other.lost:
		case s == host:
			w.check(other.Synchronize(context.Background()))
		default:
			w.logf("  %v waits for %v", s, other)
			w.check(s.WaitStream(other.Stream))
		}
	}
}

// newResult returns device memory that nothing has used.
func (w *world) newResult(size int) mr.View[byte, device.Ptr] {
	w.resultsUsed += size
	return must.Get(mr.ViewOf[byte](w.dev, w.results.Ptr()+device.Ptr(w.resultsUsed-size), size))
}

// expect queues a kernel on s that compares memory with what the given line of the log should have read.
func (w *world) expect(line int, memory sim.Range, want content, s *stream) {
	w.check(w.gpu.Launch(s.Handle(), sim.Kernel{
		Reads: []sim.Range{memory},
		Run:   func(reads, _ [][]byte) { w.compare(line, reads[0], want) },
	}))
	w.checkReports(!want.known)
}

// checkReports fails the seed if the detector has reported anything, bar a read of unset bytes where that was meant.
func (w *world) checkReports(readUnknown bool) {
	reports := w.gpu.TakeErr()
	if reports == nil {
		return
	}
	for report := range strings.SplitSeq(strings.TrimPrefix(reports.Error(), "sim: "), "\nsim: ") {
		if !readUnknown || !strings.HasPrefix(report, "uninitialized read") {
			w.recordf("the GPU was misused: %v", report)
		}
	}
}

func (w *world) holdStream() bool {
	s := w.nearStream()
	if w.chance(8) && !w.far.lost {
		s = w.far
	}
	w.logf("hold %v", s)
	w.holds = append(w.holds, hold{s.name, w.gpu.Hold(s.Handle())})
	return true
}

func (w *world) releaseOne() bool {
	if len(w.holds) == 0 {
		return false
	}
	w.release(w.random.IntN(len(w.holds)))
	return true
}

func (w *world) release(i int) {
	h := w.holds[i]
	w.holds = slices.Delete(w.holds, i, i+1)
	w.logf("release %s", h.name)
	h.release()
}

// declareFarStream says that the other device uses a buffer, as it may through peer access.
func (w *world) declareFarStream() bool {
	it := pickWhere(w, w.items, (*item).isLiveBuffer)
	if it == nil || w.far.lost {
		return false
	}
	w.logf("declare that %v uses %v", w.far, it)
	err := it.buffer.UseOn(w.far.Stream)
	return !w.foundOverwritten(it, err) && w.succeeded(err, mr.ErrWrongDevice)
}

// loseFarDevice first lets the device's work finish, since the model expects its writes and its reads.
// A kernel says when that is, so that the library does not learn of it.
func (w *world) loseFarDevice() bool {
	if w.far.lost || w.chance(2) {
		return false
	}
	w.logf("lose the device of %v", w.far)
	finished := make(chan struct{})
	w.check(w.gpu.Launch(w.far.Handle(), sim.Kernel{Run: func(_, _ [][]byte) { close(finished) }}))
	<-finished
	w.gpu.Inject(sim.Fault{Call: sim.CallFreeMemory, Lost: true})
	_, err := w.farDev.FreeMemory()
	w.far.lost = !w.succeeded(err, mr.ErrDeviceLost)
	return w.far.lost
}

// closeLayers closes or checks each layer once all those above it are closed.
func (w *world) closeLayers() {
	for _, l := range slices.Backward(w.layers) {
		if l.finish == nil {
			continue
		}
		w.logf("close %v", l)
		w.check(w.dev.Synchronize(context.Background()))
		if err := l.finish(); err != nil {
			w.failf("%v is not empty at the end: %v", l, err)
		}
	}
}

func (w *world) closeDevices() {
	w.logf("close the devices")
	w.check(w.dev.Synchronize(context.Background()))
	w.check(w.results.Free())
	if err := w.farDev.Close(); !w.far.lost {
		w.check(err)
	}
	w.check(w.dev.Close())
	if err := w.gpu.Leaks(); err != nil {
		w.failf("GPU objects leaked: %v", err)
	}
}
