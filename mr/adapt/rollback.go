package adapt

import (
	"errors"

	"github.com/gpumr/gpumr/mr"
)

// rollBack frees a block that its caller will not get, and returns the cause with any error from that.
func rollBack[P mr.Pointer](cause error, r mr.MemoryResource[P], p P, l mr.Layout, s *mr.Stream) error {
	s = behindFailedFill(cause, s)
	return errors.Join(cause, mr.DeviceOf(r).Undo(func() error { return r.Deallocate(p, l, s) }))
}

// rollBackGrowth is rollBack for the bytes that a block has just gained.
func rollBackGrowth[P mr.Pointer](cause error, r mr.MemoryResource[P], c mr.Resizing[P]) error {
	s := behindFailedFill(cause, c.Stream)
	undo := func() error { return mr.Resize(r, c.Ptr, c.Resized(), c.Layout.Size, s) }
	if undo() == nil { // until it succeeds the block cannot be freed, so a passing fault gets a second try at once
		return cause
	}
	return errors.Join(cause, mr.DeviceOf(r).Undo(undo))
}

// behindFailedFill returns the stream to roll back on. That is s, unless a fill in host order may still be running.
func behindFailedFill(cause error, s *mr.Stream) *mr.Stream {
	if unfinished, ok := errors.AsType[*mr.UnfinishedError](cause); ok && s == nil {
		return unfinished.Stream
	}
	return s
}
