package adapt

import (
	"errors"

	"github.com/gpumr/gpumr/mr"
)

// A decorator is the part of an adaptor that lets its upstream's abilities show through.
type decorator[P mr.Pointer] struct{ upstream mr.MemoryResource[P] }

// Upstream returns the resource below.
func (d decorator[P]) Upstream() mr.MemoryResource[P] { return d.upstream }

// A passThrough is a decorator that also forwards the calls. The type that embeds it may have some of its own.
type passThrough[P mr.Pointer] struct{ mr.MemoryResource[P] }

func (t passThrough[P]) Upstream() mr.MemoryResource[P] { return t.MemoryResource }

func (t passThrough[P]) Resize(c mr.Resizing[P]) error { return c.PassTo(t.MemoryResource) }

// IsEqual holds because such a layer keeps no record of its blocks.
func (t passThrough[P]) IsEqual(other mr.MemoryResource[P]) bool {
	return mr.Equal(t.MemoryResource, other)
}

var errNoUpstream = errors.New("the adaptor has no upstream: it was made on a nil resource")

// unusable is what a constructor with no error to return gives for a bad argument: every call says what was wrong.
type unusable[P mr.Pointer] struct{ err error }

func (u unusable[P]) Allocate(mr.Layout, *mr.Stream) (P, error) { return 0, u.err }
func (u unusable[P]) Deallocate(P, mr.Layout, *mr.Stream) error { return u.err }

func (u unusable[P]) Resize(mr.Resizing[P]) error { return u.err }

// orMissing returns r, or in place of nil a resource whose every call says what is wrong.
func orMissing[P mr.Pointer](r mr.MemoryResource[P]) mr.MemoryResource[P] {
	if r == nil {
		return unusable[P]{errNoUpstream}
	}
	return r
}
