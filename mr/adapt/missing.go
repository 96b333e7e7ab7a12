package adapt

import (
	"errors"

	"github.com/gpumr/gpumr/mr"
)

// orMissing returns r, or in place of nil a resource whose every call says what is wrong.
func orMissing[P mr.Pointer](r mr.MemoryResource[P]) mr.MemoryResource[P] {
	if r == nil {
		return missing[P]{}
	}
	return r
}

type missing[P mr.Pointer] struct{}

var errMissingUpstream = errors.New("the upstream resource is nil")

func (missing[P]) Allocate(mr.Layout, *mr.Stream) (P, error) { return 0, errMissingUpstream }
func (missing[P]) Deallocate(P, mr.Layout, *mr.Stream) error { return errMissingUpstream }
