package mrtest

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/gpumr/gpumr/mr"
)

// A toy is a small, correct cache of whole blocks, until it is given a flaw.
type toy[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	flaw     string

	mu     sync.Mutex
	live   map[P]mr.Layout
	cached []cachedBlock[P]
	closed bool
	quota  int
}

type cachedBlock[P mr.Pointer] struct {
	mr.Block[P]
	fence mr.Fence
}

func toyWith[P mr.Pointer](flaw string) func(testing.TB, mr.MemoryResource[P]) mr.MemoryResource[P] {
	return func(_ testing.TB, upstream mr.MemoryResource[P]) mr.MemoryResource[P] {
		return &toy[P]{upstream: upstream, flaw: flaw, live: map[P]mr.Layout{}, quota: 1000}
	}
}

func (y *toy[P]) Upstream() mr.MemoryResource[P] {
	if y.flaw == "hides its upstream" {
		return nil
	}
	return y.upstream
}

func (y *toy[P]) Device() *mr.Device { return mr.DeviceOf(y.upstream) }

func (y *toy[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	switch {
	case y.flaw == "panics" && l.Size < 0:
		panic("negative size")
	case y.flaw == "refuses size 0" && l.Size == 0:
		return 0, mr.ErrInvalidLayout
	case y.flaw == "takes any stream" && !s.Device().Same(y.Device()), y.flaw == "ignores captures" && s.Capturing():
		s = nil
	}
	if err := l.Check(); err != nil || l.Size == 0 {
		return 0, err
	}
	if err := errors.Join(y.Device().Accepts(P(0).Kind(), s), s.Ready()); err != nil {
		return 0, err
	}
	if p, err := y.reuse(l, s); p != 0 || err != nil {
		return p, err
	}
	p, err := y.grow(l, s)
	y.mu.Lock()
	defer y.mu.Unlock()
	if err == nil {
		y.live[p] = l
		return p, nil
	}
	if y.flaw == "loses quota" {
		y.quota--
	}
	if i := slices.IndexFunc(y.cached, func(c cachedBlock[P]) bool { return c.Layout.Matches(l) }); i >= 0 {
		return 0, &mr.OutOfMemoryError{Layer: "toy", Wait: y.cached[i].fence.Wait, Err: err}
	}
	return 0, err
}

func (y *toy[P]) grow(l mr.Layout, s *mr.Stream) (P, error) {
	if y.flaw == "locks around its upstream" {
		y.mu.Lock()
		defer y.mu.Unlock()
	}
	return y.upstream.Allocate(y.upstreamLayout(l), s)
}

func (y *toy[P]) upstreamLayout(l mr.Layout) mr.Layout {
	if y.flaw == "drops alignment" {
		l.Align = 0
	}
	return l
}

func (y *toy[P]) reuse(l mr.Layout, s *mr.Stream) (P, error) {
	y.mu.Lock()
	defer y.mu.Unlock()
	if y.quota <= 0 {
		return 0, mr.ErrOutOfMemory
	}
	for i, c := range y.cached {
		if c.Layout.Matches(l) && y.usable(c.fence, s) {
			y.cached, y.live[c.Ptr] = slices.Delete(y.cached, i, i+1), l
			return c.Ptr, nil
		}
	}
	return 0, nil
}

func (y *toy[P]) usable(f mr.Fence, s *mr.Stream) bool {
	switch done, _ := f.Done(); {
	case done, y.flaw == "skips the wait" && s != nil, y.flaw == "reuses a graph's memory" && f.Held():
		return true
	case y.flaw == "blocks":
		return f.Wait(context.Background()) == nil
	}
	inStreamOrder := !P(0).Kind().HostVisible() || y.flaw == "treats the host as a stream"
	return inStreamOrder && s != nil && s.WaitFor(f) == nil
}

func (y *toy[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if p == 0 && l.Size == 0 {
		return nil
	}
	if y.flaw == "needs an open stream" && s.Closed() {
		return mr.ErrClosed
	}
	if err := y.Device().Accepts(p.Kind(), s); err != nil {
		return err
	}
	fence, err := s.Fence()
	if err != nil {
		return err
	}
	y.mu.Lock()
	had, live := y.live[p]
	if !live || !had.Matches(l) && y.flaw != "takes any layout" {
		y.mu.Unlock()
		return mr.ErrInvalidPointer
	}
	delete(y.live, p)
	y.cached = append(y.cached, cachedBlock[P]{mr.Block[P]{Ptr: p, Layout: had}, fence})
	closed := y.closed
	y.mu.Unlock()
	if closed {
		return y.Trim(context.Background(), 0)
	}
	return nil
}

func (y *toy[P]) Lookup(p P) (mr.Block[P], bool) {
	y.mu.Lock()
	defer y.mu.Unlock()
	for start, l := range y.live {
		if p-start < P(l.Size) {
			if y.flaw == "misstates layouts" {
				l.Size++
			}
			return mr.Block[P]{Ptr: start, Layout: l}, true
		}
	}
	return mr.Block[P]{}, false
}

func (y *toy[P]) Trim(ctx context.Context, _ int) (err error) {
	y.mu.Lock()
	cached := y.cached
	y.cached = nil
	y.mu.Unlock()
	for _, c := range cached {
		err = errors.Join(err, c.fence.Wait(ctx), y.upstream.Deallocate(c.Ptr, y.upstreamLayout(c.Layout), nil))
	}
	return err
}

func (y *toy[P]) Close() error {
	err := y.Trim(context.Background(), 0)
	if y.flaw == "closes its upstream" {
		err = errors.Join(err, y.upstream.(*spy[P]).Close())
	}
	if y.closed = true; len(y.live) > 0 && y.flaw != "closes silently" {
		return errors.New("blocks are live")
	}
	return err
}

// A verdict stands in for a test that is expected to fail.
type verdict struct {
	testing.TB
	ctx      context.Context
	text     string
	cleanups []func()
}

func (v *verdict) Errorf(format string, args ...any) { v.text += fmt.Sprintf(format, args...) + "\n" }
func (v *verdict) Fatal(args ...any)                 { v.Fatalf("%s", fmt.Sprint(args...)) }
func (v *verdict) Cleanup(f func())                  { v.cleanups = append(v.cleanups, f) }
func (v *verdict) Context() context.Context          { return v.ctx }

func (v *verdict) Fatalf(format string, args ...any) {
	v.Errorf(format, args...)
	runtime.Goexit()
}

// failures runs test as package testing would, and returns what it reported.
func failures(t *testing.T, test func(testing.TB)) string {
	ctx, cancel := context.WithCancel(t.Context())
	v := &verdict{TB: t, ctx: ctx}
	<-start(func() error {
		test(v)
		return nil
	})
	cancel()
	for _, f := range slices.Backward(v.cleanups) {
		f()
	}
	return v.text
}
