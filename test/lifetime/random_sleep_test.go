package lifetime

// These operations take memory from the stack: they put its paged pool to sleep, or have another pool fill the device.

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// A sleeper is a paged pool, or a caching allocator of pages.
type sleeper interface {
	Sleep(ctx context.Context, backup mr.MemoryResource[pinned.Ptr]) error
	Wake(ctx context.Context) error
}

// sleepAndWake tries a few things in between, all of which must be refused but the frees.
func (w *world) sleepAndWake() bool {
	l := pickWhere(w, w.layers, func(l *layer) bool { return l.sleeper != nil })
	if l == nil {
		return false
	}
	backup := pick(w, nil, pinned.New(w.dev), pinned.New(w.dev))
	w.logf("put %v to sleep; with a backup: %v", l, backup != nil)
	var permitted []error
	if slices.ContainsFunc(w.items, func(it *item) bool { return it.export != nil && it.layer.restsOn(l) }) {
		permitted = append(permitted, mr.ErrUnsupported)
	}
	if !w.succeeded(l.sleeper.Sleep(context.Background(), backup), permitted...) {
		return false
	}
	if pages := w.gpu.Live().Pages; pages > 0 {
		w.failf("%v is asleep with %d pages", l, pages)
	}
	for range w.random.IntN(5) {
		pick(w, w.useAsleep, w.allocateAsleep, w.launchAsleep, func(*layer) { w.free() }, func(*layer) { w.trim() })(l)
	}
	w.logf("wake %v", l)
	w.check(l.sleeper.Wake(context.Background()))
	if backup == nil {
		w.noteDrop(l)
	}
	return true
}

// noteDrop brings the model up to date after the contents of l have been dropped.
func (w *world) noteDrop(l *layer) {
	for _, it := range w.items {
		switch {
		case it.layer.liesIn(l) && it.born == nil:
			it.content = filledWith(0)
		case it.layer.restsOn(l):
			it.content = unknown
		}
	}
}

func (w *world) requireAsleep(err error, alsoPermitted ...error) {
	if w.succeeded(err, append(alsoPermitted, mr.ErrAsleep)...) {
		w.failf("the call succeeded on a pool that is asleep")
	}
}

func (w *world) useAsleep(l *layer) {
	if it := pickWhere(w, w.items, func(it *item) bool { return it.isLive() && it.layer.liesIn(l) }); it != nil {
		s := w.nearStreamOrHost()
		w.logf("  fill and read %v on %v", it, s)
		w.requireAsleep(it.memory.Fill(0xEE, s.Stream))
		if err := it.layer.copyRowsTo(w.newResult(it.layout.Size), it.memory, s.Stream); !w.foundUnreadable(it, err) {
			w.requireAsleep(err)
		}
	}
}

func (w *world) allocateAsleep(l *layer) {
	upper, s := pickWhere(w, w.layers, func(upper *layer) bool { return upper.liesIn(l) }), w.nearStreamOrHost()
	w.logf("  allocate from %v on %v", upper, s)
	_, err := upper.makeBuffer(100, s.Stream)
	w.requireAsleep(err, upper.refusals()...)
}

func (w *world) launchAsleep(l *layer) {
	usesPool := func(a access) bool { return a.item.layer.liesIn(l) }
	if g := pickWhere(w, w.graphs, func(g *graph) bool { return slices.ContainsFunc(g.accesses, usesPool) }); g != nil {
		w.logf("  launch %v", g)
		w.requireAsleep(g.Launch(w.nearStream().Stream))
	}
}

// squeeze has a new pool ask for more than the device has free, so that the stack's pools give it their idle memory.
// It reports whether they had any.
func (w *world) squeeze() bool {
	rival, free := must.Get(pool.New(device.New(w.dev), pool.Options{})), must.Get(w.dev.FreeMemory())
	w.logf("ask another pool for more than is free")
	b, err := mr.Make[byte](rival, free+1, w.nearStreamOrHost().Stream)
	w.succeeded(err, mr.ErrOutOfMemory)
	w.check(errors.Join(b.Free(), rival.Close()))
	return must.Get(w.dev.FreeMemory()) > free
}
