package mrtest

import (
	"context"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
)

// A spy lies between the resource under test and its base. It notes what reaches it, and can run out of memory.
type spy[P mr.Pointer] struct {
	base mr.MemoryResource[P]

	live, allocations atomic.Int64
	limit             atomic.Pointer[int64] // on live
	trimmed, closed   atomic.Bool
	callBack          atomic.Pointer[func()] // run by the next call
}

// capAt makes the spy refuse to go beyond the given bytes, until lift is called.
func (s *spy[P]) capAt(bytes int64) (lift func()) {
	s.limit.Store(&bytes)
	return func() { s.limit.Store(nil) }
}

// exhaust leaves the resource only the memory that it has, so that it must reuse that.
func (s *spy[P]) exhaust() (lift func()) { return s.capAt(s.live.Load()) }

func (s *spy[P]) used() bool { return s.allocations.Load() > 0 }

func (s *spy[P]) enter() {
	if f := s.callBack.Swap(nil); f != nil {
		(*f)()
	}
}

func (s *spy[P]) Allocate(l mr.Layout, on *mr.Stream) (P, error) {
	s.enter()
	if limit := s.limit.Load(); limit != nil && l.Size > 0 && int64(l.Size) > *limit-s.live.Load() {
		if err := on.Ready(); err != nil { // as a real resource says first
			return 0, err
		}
		return 0, &mr.OutOfMemoryError{Layer: "test upstream", Requested: l.Size}
	}
	p, err := s.base.Allocate(l, on)
	if err == nil {
		s.live.Add(int64(l.Size))
		s.allocations.Add(1)
	}
	return p, err
}

func (s *spy[P]) Deallocate(p P, l mr.Layout, on *mr.Stream) error {
	s.enter()
	err := s.base.Deallocate(p, l, on)
	if err == nil {
		s.live.Add(-int64(l.Size))
	}
	return err
}

func (s *spy[P]) Resize(c mr.Resizing[P]) error {
	s.enter()
	if limit := s.limit.Load(); limit != nil && int64(c.Change()) > max(*limit-s.live.Load(), 0) {
		return &mr.OutOfMemoryError{Layer: "test upstream", Requested: c.Change()}
	}
	err := c.PassTo(s.base)
	if err == nil {
		s.live.Add(int64(c.Change()))
	}
	return err
}

func (s *spy[P]) Upstream() mr.MemoryResource[P] { return s.base }

func (s *spy[P]) Trim(context.Context, int) error {
	s.trimmed.Store(true)
	return nil
}

func (s *spy[P]) Close() error {
	s.closed.Store(true)
	return nil
}
