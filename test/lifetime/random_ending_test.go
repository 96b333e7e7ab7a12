package lifetime

// These operations end many blocks at once: they reset an arena, end a scope or restore a private pool.

import "slices"

func (w *world) resetArena() bool {
	l := pickWhere(w, w.layers, func(l *layer) bool { return l.role == arenaRole && !l.closed })
	return l != nil && w.endBlocks("reset", l, w.nearStreamOrHost())
}

func (w *world) endScope() bool {
	l := pickWhere(w, w.layers, func(l *layer) bool { return l.role == scopeRole && !l.closed })
	return l != nil && w.endBlocks("end", l, l.stream)
}

func (w *world) endBlocks(verb string, l *layer, s *stream) bool {
	w.prepareBareBlocks(l, s)
	w.logf("%s %v on %v", verb, l, s)
	w.check(l.end(s.Stream))
	l.closed = l.role == scopeRole
	w.noteEnding(l, true)
	return true
}

// checkpoint may be refused while a block is pending or exported, which the model does not know.
func (w *world) checkpoint() bool {
	l := pickWhere(w, w.layers, func(l *layer) bool { return l.role == privateRole })
	if l == nil {
		return false
	}
	w.logf("checkpoint %v", l)
	restorer, err := l.checkpoint()
	if err != nil {
		w.refused(err)
		return false
	}
	l.restorer = restorer
	return true
}

// restore may be refused while graphs or exports hold blocks, or if memory of the checkpoint has gone back upstream.
func (w *world) restore() bool {
	l := pickWhere(w, w.layers, func(l *layer) bool { return l.restorer != nil })
	if l == nil {
		return false
	}
	s := w.nearStream()
	w.prepareBareBlocks(l, s)
	w.logf("restore %v on %v", l, s)
	created, err := l.restorer(s.Stream)
	if err != nil {
		w.refused(err)
	}
	w.noteEnding(l, err == nil)
	// A created block may lie in a graph's scratch, where nothing protects a bare block, or be the very block that a
	// graph still uses.
	exposed := slices.ContainsFunc(w.items, func(it *item) bool {
		return it.born != nil || it.freed && it.layer.restsOn(l) && len(w.graphsUsing(it)) > 0
	})
	for _, b := range created {
		it := w.adoptBlock(l, b, s)
		w.logf("  it has created %v of %d bytes", it, b.layout.Size)
		if exposed || b.layout.Size > chunkSize {
			w.deallocate(it, s)
		} else {
			w.fillOn(it, s)
		}
	}
	return err == nil
}

// prepareBareBlocks does what the user has to before the blocks of l end on s. It closes the graphs that use a bare
// block, and orders s after the block's other streams. It frees the blocks for which the model cannot tell whether they
// will end, since a bare block cannot be asked.
func (w *world) prepareBareBlocks(l *layer, s *stream) {
	for _, it := range w.items {
		fate := it.layer.fateOf(true, l)
		if it.freed || !it.isBare() || fate == survives {
			continue
		}
		for _, g := range w.graphsUsing(it) {
			w.closeGraph(g)
		}
		if fate == either {
			w.deallocate(it, s)
			continue
		}
		for _, user := range it.users {
			// An arena and a scope follow the stream that a block was allocated on by themselves.
			if user != it.home || l.role == privateRole {
				w.order(s, user)
			}
		}
	}
}

// noteEnding brings the model up to date after the blocks of l have ended, and checks that the buffers know of it.
// After a call that was refused, a buffer may have ended or not, and bare blocks are as they were.
func (w *world) noteEnding(l *layer, succeeded bool) {
	for _, it := range w.items {
		switch fate := it.layer.fateOf(it.isBare(), l); {
		case it.freed || fate == survives:
		case it.isBare():
			it.freed = succeeded
		case succeeded && fate == ends || it.layer.addressOf(it.buffer) == 0:
			it.freed = true
			w.requireClosed(it)
		}
	}
	for _, upper := range w.layers {
		if upper != l && upper.role == arenaRole && upper.restsOn(l) {
			upper.closed = true
		}
	}
	w.replaceClosedLayers()
}

// replaceClosedLayers draws new layers in place of those that can no longer serve requests.
func (w *world) replaceClosedLayers() {
	dropped := 0
	for ; w.top.mayBeClosed(); dropped++ {
		w.top = w.top.below[0]
	}
	w.growStack(dropped)
}
