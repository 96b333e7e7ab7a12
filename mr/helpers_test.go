package mr_test

import (
	"cmp"
	"context"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
)

const mib = 1 << 20

// buffer makes a buffer that is freed when the test ends.
func buffer[T any, P mr.Pointer](t *testing.T, r mr.MemoryResource[P], n int, s *mr.Stream) *mr.Buffer[T, P] {
	t.Helper()
	b, err := mr.Make[T](r, n, s)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, b.Free()) })
	return b
}

func contents[T any, P mr.Pointer](t *testing.T, b *mr.Buffer[T, P], s *mr.Stream) []T {
	t.Helper()
	values := make([]T, b.Len())
	require.NoError(t, b.Download(t.Context(), values, s))
	return values
}

func fence(t *testing.T, s *mr.Stream) mr.Fence {
	t.Helper()
	f, err := s.Fence()
	require.NoError(t, err)
	return f
}

func done(t *testing.T, f interface{ Done() (bool, error) }) bool {
	t.Helper()
	finished, err := f.Done()
	require.NoError(t, err)
	return finished
}

func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// lazy is a resource whose Deallocate only takes note, so that a test can see what a free is ordered after.
// It serves capturing streams, as a private pool does.
type lazy[P mr.Pointer] struct {
	t        *testing.T
	upstream mr.MemoryResource[P]
	fences   []mr.Fence
	streams  []*mr.Stream
	fail     error
}

func newLazy[P mr.Pointer](t *testing.T, upstream mr.MemoryResource[P]) *lazy[P] {
	return &lazy[P]{t: t, upstream: upstream}
}

func (r *lazy[P]) Upstream() mr.MemoryResource[P] { return r.upstream }

func (r *lazy[P]) Allocate(l mr.Layout, _ *mr.Stream) (P, error) { return r.upstream.Allocate(l, nil) }

func (r *lazy[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	f, err := s.Fence()
	if err = cmp.Or(err, r.fail); err != nil {
		return err
	}
	r.fences, r.streams = append(r.fences, f), append(r.streams, s)
	r.t.Cleanup(func() {
		require.NoError(r.t, f.Wait(context.Background()))
		require.NoError(r.t, r.upstream.Deallocate(p, l, nil))
	})
	return nil
}

// until yields to other goroutines until a condition holds.
func until(holds func() bool) {
	for !holds() {
		runtime.Gosched()
	}
}
