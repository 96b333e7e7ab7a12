package lifetime

// These operations allocate, write, read, move and free buffers and bare blocks outside a capture.

import (
	"bytes"
	"context"
	"errors"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func (w *world) makeBuffer() bool { return w.allocateAndWrite(false) }

func (w *world) allocateBlock() bool { return w.allocateAndWrite(true) }

// allocateAndWrite mostly uses the top of the stack. It mostly writes at once, which shows a reuse that came too early.
func (w *world) allocateAndWrite(bare bool) bool {
	l := w.top
	if w.chance(4) {
		l = pick(w, w.layers...)
	}
	s := w.streamFor(l)
	it := w.newItem(l, bare, s)
	if it == nil {
		return false
	}
	if it.content.known && w.chance(2) {
		w.readOn(it, s)
	}
	if !w.chance(8) {
		w.fillOn(it, s)
	}
	return true
}

// withLiveItem calls use with a random live item and a stream for it, and reports whether there was one.
func (w *world) withLiveItem(use func(*item, *stream)) bool {
	it := pickWhere(w, w.items, (*item).isLive)
	if it != nil {
		use(it, w.streamFor(it.layer))
	}
	return it != nil
}

func (w *world) fill() bool { return w.withLiveItem(w.fillOn) }

func (w *world) upload() bool { return w.withLiveItem(w.uploadOn) }

func (w *world) queueRead() bool { return w.withLiveItem(w.readOn) }

func (w *world) download() bool { return w.withLiveItem(w.downloadOn) }

func (w *world) fillOn(it *item, s *stream) {
	w.write("fill", it, s, func(value byte) error { return it.memory.Fill(value, s.Stream) })
}

func (w *world) uploadOn(it *item, s *stream) {
	w.write("upload", it, s, func(value byte) error {
		return it.memory.Upload(context.Background(), bytes.Repeat([]byte{value}, it.layout.Size), s.Stream)
	})
}

func (w *world) write(verb string, it *item, s *stream, write func(value byte) error) {
	c := w.newContent()
	w.logf("%s %v with %#02x on %v", verb, it, c.value, s)
	w.prepare(it, true, s)
	w.check(write(c.value))
	it.noteWrite(c, s)
	it.mayBeOverwritten = false
}

// readOn queues a copy or a kernel that reads the item. The bytes are compared when s gets that far.
func (w *world) readOn(it *item, s *stream) {
	// The library cannot refuse a kernel's read, so only a copy reads a buffer that may have been overwritten.
	byKernel := s != host && !it.mayBeOverwritten && (s == w.far || w.chance(3))
	if !byKernel && s == w.far {
		s = w.nearStream()
	}
	line := w.logf("read %v on %v", it, s)
	w.prepare(it, false, s)
	it.users.add(s)
	if byKernel {
		w.expect(line, sim.RangeOf(it.addr, it.layout.Size), it.content, s)
		w.check(it.memory.UseOn(s.Stream))
		return
	}
	result := w.newResult(it.layout.Size)
	err := w.anyCopy(it)(result, it.memory, s.Stream)
	if w.foundUnreadable(it, err) {
		return
	}
	w.check(err)
	if s == host {
		w.check(w.compareNow(line, result, it, host))
	} else {
		w.expect(line, sim.RangeOf(result.Ptr(), result.Size()), it.content, s)
	}
}

// anyCopy draws a plain copy or a pitched one.
func (w *world) anyCopy(it *item) func(mr.View[byte, device.Ptr], memory, *mr.Stream) error {
	return pick(w, it.layer.copyTo, it.layer.copyTo, it.layer.copyRowsTo)
}

func (w *world) downloadOn(it *item, s *stream) {
	line := w.logf("download %v on %v", it, s)
	w.prepare(it, false, s)
	if err := w.compareNow(line, it.memory, it, s); !w.foundUnreadable(it, err) {
		w.check(err)
	}
}

// compareNow downloads m, and compares it with what the item should hold.
func (w *world) compareNow(line int, m memory, it *item, s *stream) error {
	got := make([]byte, it.layout.Size)
	err := m.Download(context.Background(), got, s.Stream)
	if err == nil {
		w.compare(line, got, it.content)
	}
	return err
}

// free leaves out the bare blocks that an open graph uses, which the user has to keep.
func (w *world) free() bool {
	it := pickWhere(w, w.items, func(it *item) bool {
		return it.isLive() && (!it.isBare() || len(w.graphsUsing(it)) == 0)
	})
	if it != nil {
		w.freeOn(it, w.streamFor(it.layer))
	}
	return it != nil && it.freed
}

func (w *world) freeOn(it *item, s *stream) {
	switch {
	case it.isBare():
		w.deallocate(it, s)
		return
	case w.chance(3):
		w.logf("free %v on %v", it, s)
		w.check(it.buffer.FreeOn(s.Stream))
	default:
		w.logf("free %v", it)
		w.check(it.buffer.Free())
	}
	it.freed = true
}

// deallocate orders the free of a bare block after its uses, or has the layer do so if it can.
func (w *world) deallocate(it *item, s *stream) {
	w.logf("free %v on %v", it, s)
	if it.layer.useOn == nil || w.chance(3) {
		w.order(s, it.users...)
	} else {
		for _, user := range it.users {
			if !user.lost {
				w.logf("  declare that %v uses %v", user, it)
				w.check(it.layer.useOn(it.addr, user.Stream))
			}
		}
	}
	err := it.layer.deallocate(it.addr, it.layout, s.Stream)
	if it.export != nil && it.layer.role == baseRole {
		if err == nil {
			w.failf("the exported %v went back to the driver", it)
		}
		w.refused(err)
		return
	}
	if err != nil && it.export != nil && it.layer.reaches(func(l *layer) bool { return l.poisons }) {
		w.refused(err) // A guard may refuse the free in order to keep the exported bytes intact.
		w.endExport(it)
		err = it.layer.deallocate(it.addr, it.layout, s.Stream)
	}
	w.check(err)
	it.freed = true
}

func (w *world) useFreedBuffer() bool {
	it := pickWhere(w, w.items, func(it *item) bool { return it.freed && !it.isBare() && it.layout.Size > 0 })
	if it == nil {
		return false
	}
	w.logf("use and free %v again", it)
	w.requireClosed(it)
	w.check(it.buffer.Free())
	return true
}

func (w *world) requireClosed(it *item) {
	s := w.nearStream().Stream
	_, readErr := it.buffer.At(context.Background(), 0, s)
	for _, err := range []error{readErr, it.buffer.Fill(0xEE, s)} {
		if !errors.Is(err, mr.ErrClosed) {
			w.failf("%v has ended, but using it gives: %v", it, err)
		}
	}
}

// move changes the capacity of a buffer, and leaves its length as it was.
func (w *world) move() bool {
	it := pickWhere(w, w.items, func(it *item) bool { return it.isLiveBuffer() && it.layout.Room == 0 })
	if it == nil {
		return false
	}
	s := w.streamFor(it.layer)
	w.logf("move %v on %v", it, s)
	w.prepare(it, true, s)
	err := w.changeCapacity(it, s)
	addr, inGraph := it.layer.addressOf(it.buffer), len(w.graphsUsing(it)) > 0
	switch {
	case addr == it.addr && err != nil:
		it.users.add(s) // The copy may have been queued before the failure.
		if it.export != nil || inGraph && errors.Is(err, mr.ErrCapturing) {
			w.refused(err)
		} else if !w.foundUnreadable(it, err) {
			w.succeeded(err, it.layer.refusals()...)
		}
		return false
	case addr == it.addr: // It has grown where it lies.
		it.users.add(s)
		return false
	case inGraph || it.export != nil:
		w.failf("%v has moved while an open graph or an export uses it", it)
	}
	w.check(err)
	it.addr, it.home, it.born, it.mayBeOverwritten = addr, s, nil, false
	it.noteWrite(it.content, s)
	return true
}

func (w *world) changeCapacity(it *item, s *stream) error {
	ctx, b := context.Background(), it.buffer
	switch larger := b.Cap() + 3*kib; {
	case b.Cap() > it.layout.Size:
		return b.ShrinkToFit(ctx, s.Stream)
	case w.chance(2):
		return b.Reserve(ctx, larger, s.Stream)
	default:
		return errors.Join(b.Resize(ctx, larger, s.Stream), b.Resize(ctx, it.layout.Size, s.Stream))
	}
}

func (w *world) trim() bool {
	l := pick(w, w.layers...)
	w.logf("trim %v", l)
	err := l.trim()
	if l.mayBeClosed() {
		return w.succeeded(err, mr.ErrClosed)
	}
	return w.succeeded(err)
}

// retire ends an item's export, and reads and frees the item if it is live.
func (w *world) retire(it *item) {
	if it.export != nil {
		w.endExport(it)
	}
	if it.isLive() {
		w.readOn(it, w.nearStream())
		w.freeOn(it, w.nearStream())
	}
}
