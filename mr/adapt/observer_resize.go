package adapt

import (
	"time"

	"github.com/gpumr/gpumr/mr"
)

// Resize implements [mr.Resizer]. It is recorded as the free of the block and an allocation of the new size at the same
// address, which every sink and every file format understands.
func (o *Observer[P]) Resize(c mr.Resizing[P]) error {
	if err := c.CheckAsked(o); err != nil {
		return err
	}
	sinks := o.sinks()
	replace := func(from, to mr.Layout) {
		o.reportBlock(sinks, mr.Freed, c.Ptr, from, c.Stream)
		o.reportBlock(sinks, mr.Allocated, c.Ptr, to, c.Stream)
	}
	if c.Change() < 0 && sinks != nil { // the records come first, as that of a free does
		if block, _ := mr.Lookup(o.upstream, c.Ptr); block.CheckFree(c.Ptr, c.Layout) != nil {
			return c.PassTo(o.upstream) // which refuses it, and the records would bring a block to life
		}
		replace(c.Layout, c.Resized())
		err := c.PassTo(o.upstream)
		if err != nil {
			replace(c.Resized(), c.Layout)
		}
		return err
	}

	err := c.PassTo(o.upstream)
	switch {
	case err == nil && c.Change() > 0:
		replace(c.Layout, c.Resized())
	case refusedForGood(c, err):
		err = nameHolders(o.countRefusal(err), sinks)
		o.report(sinks, event[P]{mr.AllocateFailed, 0, mr.Layout{Size: c.Change()}, c.Stream, err}, time.Time{})
	}
	return err
}

// reportBlock records an allocation or a free, unless the block has no bytes.
func (o *Observer[P]) reportBlock(sinks []*attachment, action mr.Action, p P, l mr.Layout, s *mr.Stream) {
	if l.Size > 0 {
		o.report(sinks, event[P]{action, p, l, s, nil}, time.Time{})
	}
}
