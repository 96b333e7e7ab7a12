package lifetime

// These operations make growable buffers and change their lengths, and move an item's bytes as rows or from a file.

import (
	"bytes"
	"context"

	"github.com/gpumr/gpumr/mr"
)

const growableRoom = 8 * chunkSize

// growableLength draws a length of no page, of part of one, or of several. The longest takes a load two chunks.
func (w *world) growableLength() int {
	return pick(w, 0, 100, 5000, chunkSize, chunkSize+4, 3*chunkSize, 5*chunkSize)
}

func (w *world) makeGrowable() bool {
	l := pickWhere(w, w.layers, (*layer).pages)
	if l == nil || w.chance(4) {
		l = w.top
	}
	s, layout := w.streamFor(l), mr.Layout{Size: max(w.growableLength(), 4), Room: growableRoom}
	w.logf("make buffer%d of %d bytes with room from %v on %v", len(w.items), layout.Size, l, s)
	permitted := l.refusals()
	if !l.pages() {
		permitted = append(permitted, mr.ErrUnsupported)
	}
	b, err := l.makeGrowable(layout, s.Stream)
	if !w.succeeded(err, permitted...) {
		return false
	}
	it := w.adopt("buffer", &item{block: block{l.addressOf(b), layout}, layer: l, memory: b, buffer: b}, s)
	w.readOn(it, s)
	w.fillOn(it, s)
	return true
}

// resize takes a growable buffer through one or two lengths, whatever graphs use it, and leaves it with some bytes.
// It orders nothing before a shrink, which is a free.
func (w *world) resize() bool {
	it := pickWhere(w, w.items, func(it *item) bool { return it.isLive() && it.layout.Room > 0 && it.export == nil })
	if it == nil {
		return false
	}
	resized := w.resizeTo(it, w.growableLength())
	if (it.layout.Size == 0 || w.chance(3)) && !w.resizeTo(it, max(w.growableLength(), 4)) && it.layout.Size == 0 {
		w.freeOn(it, w.nearStream())
	}
	return resized
}

func (w *world) resizeTo(it *item, size int) bool {
	ctx, s, before := context.Background(), w.nearStreamOrHost(), it.layout.Size
	appends := size > before && it.content.known && w.chance(2)
	w.logf("resize %v from %d to %d bytes on %v; by appending: %v", it, before, size, s, appends)
	if size > before {
		w.prepare(it, true, s) // so that all of the item then has one writer
	}
	var err error
	if appends {
		err = it.buffer.Append(ctx, bytes.Repeat([]byte{it.content.value}, size-before), s.Stream)
	} else {
		err = it.buffer.Resize(ctx, size, s.Stream)
	}
	if !w.succeeded(err, it.layer.refusals()...) {
		size = before
	}
	if it.layout.Size = size; it.buffer.Len() != size || size > 0 && it.layer.addressOf(it.buffer) != it.addr {
		w.failf("%v has %d bytes at %#x", it, it.buffer.Len(), it.layer.addressOf(it.buffer))
	}
	if size > before {
		w.checkGrowth(it, before, appends, s)
	}
	return err == nil
}

// checkGrowth reads the bytes that an item has kept and gained on s, and makes them all the same.
func (w *world) checkGrowth(it *item, before int, appended bool, s *stream) {
	if s == host {
		w.order(host, it.users...) // since only a buffer's copies and fills wait by themselves
	}
	it.noteWrite(it.content, s)
	if appended {
		w.readOn(it, s)
		return
	}
	got := make([]byte, it.layout.Size)
	line := w.logf("  download %v", it)
	if w.chance(2) {
		w.check(it.buffer.Download(context.Background(), got, s.Stream))
		w.compare(line, got[:before], it.content)
		w.compare(line, got[before:], it.layer.fresh)
	}
	w.fillOn(it, s)
}

// uploadRows writes an item as the left and the right part of four rows.
func (w *world) uploadRows() bool {
	return w.withLiveItem(func(it *item, s *stream) {
		w.write("upload the rows of", it, s, func(value byte) error {
			return it.layer.uploadRows(it.memory, bytes.Repeat([]byte{value}, it.layout.Size), s.Stream)
		})
	})
}

// load leaves out what the other device has written last. A load into memory that the CPU can touch does not tell the
// buffer, which therefore still refuses to be read once that device is lost.
func (w *world) load() bool {
	it := pickWhere(w, w.items, func(it *item) bool { return it.isLive() && it.writer != w.far })
	if it == nil {
		return false
	}
	s := w.streamFor(it.layer)
	w.write("load", it, s, func(value byte) error {
		return it.layer.load(it.memory, bytes.Repeat([]byte{value}, it.layout.Size), s.Stream)
	})
	return true
}
