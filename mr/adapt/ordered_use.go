package adapt

// This file records which streams use a block of an Ordered.

import (
	"slices"

	"github.com/gpumr/gpumr/mr"
)

type streamUse struct {
	stream *mr.Stream
	fence  mr.Fence
	taken  bool // at the use: the stream is volatile or was capturing
}

// UseOn declares that work on s uses the block that p points into, so that its free takes effect only after the work
// queued on s by then. No stream is made to wait. For a volatile stream, call it after queueing the work.
// The zero pointer and the nil stream are ignored. The block must be freed through this adaptor.
func (o *Ordered[P]) UseOn(p P, s *mr.Stream) error {
	if !o.valid() {
		return errNoUpstream
	}
	if p == 0 || s == nil {
		return nil
	}
	use := streamUse{stream: s, taken: s.Volatile() || s.Capturing()}
	if use.taken {
		var err error
		if use.fence, err = s.Fence(); err != nil {
			return err
		}
	}
	block, found := o.Lookup(p)
	o.mu.Lock()
	defer o.mu.Unlock()
	b := o.blocks[block.Ptr]
	if !found || b == nil && o.everyFree || b != nil && b.freed != 0 {
		return errInNoBlock(p)
	}
	if b == nil {
		b = o.track(block)
	}
	b.note(use)
	return nil
}

func (b *orderedBlock[P]) note(use streamUse) {
	if slices.ContainsFunc(b.uses, use.same) {
		return
	}
	// Finished users are dropped, or a long-lived block would collect a stream for every request.
	if len(b.uses) == cap(b.uses) {
		b.uses = slices.DeleteFunc(b.uses, streamUse.over)
	}
	b.uses = append(b.uses, use)
}

func (u streamUse) same(v streamUse) bool {
	return u.stream == v.stream && u.taken == v.taken && (!u.taken || u.fence == v.fence)
}

func (u streamUse) over() bool {
	if !u.taken && (!u.stream.Closed() || u.take() != nil) {
		return false
	}
	done, _ := u.fence.Done() // an error comes up again after the free
	return done
}

func (u *streamUse) take() (err error) {
	if !u.taken {
		u.fence, err = u.stream.Fence()
	}
	return err
}

// markedUses returns a fence on each use of the block that holds p which was declared to a layer of r.
func markedUses[P mr.Pointer](r mr.MemoryResource[P], p P) (fences []mr.Fence, err error) {
	for o, ok := mr.As[*Ordered[P]](r); ok; o, ok = mr.As[*Ordered[P]](o.Upstream()) {
		block, _ := o.Lookup(p)
		var uses []streamUse
		o.mu.Lock()
		if b := o.blocks[block.Ptr]; b != nil {
			uses = slices.Clone(b.uses)
		}
		o.mu.Unlock()
		for _, use := range uses {
			if err := use.take(); err != nil {
				return nil, err
			}
			fences = append(fences, use.fence)
		}
	}
	return fences, nil
}
