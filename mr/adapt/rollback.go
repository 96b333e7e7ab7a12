package adapt

import (
	"errors"

	"github.com/gpumr/gpumr/mr"
)

// rollBack frees a block that its caller will not get, and returns the cause with any error from that.
func rollBack[P mr.Pointer](cause error, r mr.MemoryResource[P], p P, l mr.Layout, s *mr.Stream) error {
	return errors.Join(cause, mr.DeviceOf(r).Undo(func() error { return r.Deallocate(p, l, s) }))
}
