package lifetime

// These operations start and end exports to other processes and libraries.

import (
	"context"
	"io"
)

// export leaves out the bare blocks whose free nothing could put off, unless they come straight from device.New.
func (w *world) export() bool {
	it := pickWhere(w, w.items, func(it *item) bool {
		return it.isLive() && it.export == nil && (!it.isBare() || it.layer.isPooled() || it.layer.role == baseRole)
	})
	if it == nil || !canExport {
		return false
	}
	s := w.nearStream()
	w.logf("export %v on %v", it, s)
	w.prepare(it, false, s)
	var err error
	var export io.Closer
	w.outside.run(func() { export, err = it.layer.export(it.addr, s.Stream) })
	// A block that a graph may overwrite is refused.
	mayBeRefused := it.born != nil || it.layer.reaches(func(l *layer) bool { return l.unexportable })
	if err != nil && mayBeRefused {
		w.refused(err)
		return false
	}
	w.check(err)
	if it.export = export; it.mayBeOverwritten {
		it.content = unknown
	}
	return true
}

type retention func() error

func (release retention) Close() error { return release() }

// retain leaves out the outputs of graphs, which a launch may overwrite under the library.
func (w *world) retain() bool {
	it := pickWhere(w, w.items, func(it *item) bool {
		return it.isLiveBuffer() && it.export == nil && it.born == nil && it.layout.Size > 0
	})
	if it == nil {
		return false
	}
	s := w.streamFor(it.layer)
	w.logf("retain %v for %v", it, s)
	release, err := it.buffer.Retain(context.Background(), s.Stream)
	if w.foundUnreadable(it, err) {
		return false
	}
	w.check(err)
	it.export = retention(release)
	it.users.add(s)
	return true
}

func (w *world) endRandomExport() bool {
	it := pickWhere(w, w.items, func(it *item) bool { return it.export != nil })
	if it != nil {
		w.endExport(it)
	}
	return it != nil
}

// endExport first reads the block as an importer would: by its address, whether or not the owner has freed it.
func (w *world) endExport(it *item) {
	line := w.logf("read and end the export of %v", it)
	w.order(host, it.writer)
	w.check(w.compareNow(line, it.layer.view(w.dev, it.addr, it.layout.Size), it, host))
	export := it.export
	it.export = nil
	w.check(export.Close())
}
