package lifetime

// This file holds the model of a buffer or a bare block. The test orders streams only where the manual leaves that to
// the user, so that the library has to do the rest.

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/gpumr/gpumr/mr"
)

// A content is the value of every byte of a block, if that is known.
type content struct {
	known bool
	value byte
}

var unknown content

func filledWith(value byte) content { return content{true, value} }

// newContent returns a value that no recent write has used, and that no adaptor fills blocks with.
func (w *world) newContent() content {
	w.lastValue = w.lastValue%200 + 1
	return filledWith(w.lastValue)
}

// An item is a buffer or a bare block. It stays in the model after its free, since a graph or an export may hold it.
type item struct {
	block
	name   string
	layer  *layer
	memory memory
	buffer buffer  // It is nil for a bare block.
	home   *stream // The item was allocated on this stream.
	freed  bool

	content content   // This is what the item holds once the work queued so far is done.
	writer  *stream   // A read must follow this stream.
	users   streamSet // A write must follow these streams.

	born             *graph    // The item was allocated in the capture of this graph.
	mayBeOverwritten bool      // A graph other than born has been launched since the last write.
	export           io.Closer // It is another process's, or a library's that has retained the buffer.
}

func (it *item) String() string { return it.name }

func (it *item) isBare() bool { return it.buffer == nil }

func (it *item) isLive() bool { return !it.freed }

func (it *item) isLiveBuffer() bool { return !it.freed && !it.isBare() }

// newItem allocates a buffer or a bare block from l. It returns nil after a refusal that is permitted.
func (w *world) newItem(l *layer, bare bool, s *stream, alsoPermitted ...error) *item {
	layout := mr.Layout{Size: pick(w, 100, 100, kib, kib, 5000, 5000, 24*kib, 48*kib)}
	var it *item
	var err error
	if bare {
		w.logf("allocate block%d of %d bytes from %v on %v", len(w.items), layout.Size, l, s)
		var addr uintptr
		if addr, err = l.allocate(layout, s.Stream); err == nil {
			it = w.adoptBlock(l, block{addr, layout}, s)
		}
	} else {
		w.logf("make buffer%d of %d bytes from %v on %v", len(w.items), layout.Size, l, s)
		var b buffer
		if b, err = l.makeBuffer(layout.Size, s.Stream); err == nil {
			it = w.adopt("buffer", &item{block: block{l.addressOf(b), layout}, layer: l, memory: b, buffer: b}, s)
		}
	}
	if !w.succeeded(err, append(l.refusals(), alsoPermitted...)...) {
		return nil
	}
	return it
}

func (w *world) adoptBlock(l *layer, b block, s *stream) *item {
	return w.adopt("block", &item{block: b, layer: l, memory: l.view(w.dev, b.addr, b.layout.Size)}, s)
}

func (w *world) adopt(kind string, it *item, s *stream) *item {
	it.name, it.home, it.writer, it.content = fmt.Sprint(kind, len(w.items)), s, s, it.layer.fresh
	it.users.add(s)
	w.items = append(w.items, it)
	return it
}

// prepare orders s after the work that a read or a write of the item must follow. A buffer does that by itself for the
// nil stream.
func (w *world) prepare(it *item, writes bool, s *stream) {
	switch {
	case s == host && !it.isBare():
	case writes:
		w.order(s, it.users...)
	default:
		w.order(s, it.writer)
	}
}

// noteWrite records a write on s, which has been ordered after all earlier uses.
func (it *item) noteWrite(c content, s *stream) {
	it.content, it.writer, it.users = c, s, nil
	it.users.add(s)
}

// foundOverwritten reports whether err is the permitted refusal to use a buffer that another graph has overwritten.
func (w *world) foundOverwritten(it *item, err error) bool {
	found := it.mayBeOverwritten && errors.Is(err, mr.ErrOverwritten)
	if found {
		w.refused(err)
	}
	return found
}

// foundUnreadable is foundOverwritten that also permits the refusal to read what a lost device may not have written.
func (w *world) foundUnreadable(it *item, err error) bool {
	if it.writer.lost && errors.Is(err, mr.ErrDeviceLost) {
		w.refused(err)
		return true
	}
	return w.foundOverwritten(it, err)
}

// graphsUsing returns the open graphs that read or write the item.
func (w *world) graphsUsing(it *item) []*graph {
	return slices.DeleteFunc(slices.Clone(w.graphs), func(g *graph) bool { return !g.uses(it) })
}
