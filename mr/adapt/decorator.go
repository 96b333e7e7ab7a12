package adapt

import (
	"errors"

	"github.com/gpumr/gpumr/mr"
)

// A decorator is the part of an adaptor that lets its upstream's abilities show through.
type decorator[P mr.Pointer] struct{ upstream mr.MemoryResource[P] }

// Upstream returns the resource below.
func (d decorator[P]) Upstream() mr.MemoryResource[P] { return d.upstream }

var errNoUpstream = errors.New("the adaptor has no upstream: make it with its constructor, on a resource that is not nil")

// unusable is what a constructor with no error to return gives for a bad argument: every call says what was wrong.
type unusable[P mr.Pointer] struct{ err error }

func (u unusable[P]) Allocate(mr.Layout, *mr.Stream) (P, error) { return 0, u.err }
func (u unusable[P]) Deallocate(P, mr.Layout, *mr.Stream) error { return u.err }
