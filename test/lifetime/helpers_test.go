// Package lifetime tests that a buffer gives the right bytes or an error in any stack of resources.
//
// Most files state single rules. The files named random_*_test.go hold one property test, which draws stacks and
// operations from a seed. A longer run, and the replay of a seed that failed:
//
//	go test ./test/lifetime -run Random -timeout 0 -random.stacks 100000
//	go test ./test/lifetime -run Random -random.seed 7 -random.stacks 1
package lifetime

import (
	"errors"
	"io"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

const kib, mib = 1 << 10, 1 << 20

type (
	deviceResource = mr.MemoryResource[device.Ptr]
	deviceBuffer   = *mr.Buffer[byte, device.Ptr]
)

// A rig is a simulated device with two streams. A race, a misuse or a leak fails its test.
type rig struct {
	t        *testing.T
	gpu      *sim.GPU
	dev      *mr.Device
	s, other *mr.Stream
}

func newRig(t *testing.T, config sim.Config) rig {
	t.Helper()
	devices, gpu := mrtest.Devices(t, config)
	return rig{t: t, gpu: gpu, dev: devices[0], s: mrtest.Stream(t, devices[0]), other: mrtest.Stream(t, devices[0])}
}

// withRig runs test in a synctest bubble, where synctest.Wait returns once every stream has finished or is held up,
// and every call on another goroutine has returned or is waiting.
func withRig(t *testing.T, test func(t *testing.T, r rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, newRig(t, sim.Config{})) })
}

// closing closes c when the test ends, which must succeed.
func closing[C io.Closer](t *testing.T, c C) C {
	t.Cleanup(func() { assert.NoError(t, c.Close()) })
	return c
}

// newBuffer makes a buffer that is freed when the test ends.
func newBuffer[P mr.Pointer](t *testing.T, r mr.MemoryResource[P], size int, s *mr.Stream) *mr.Buffer[byte, P] {
	t.Helper()
	b, err := mr.Make[byte](r, size, s)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, b.Free()) })
	return b
}

// firstByte reads the start of a buffer or a view behind the work on s.
func firstByte(t *testing.T, m memory, s *mr.Stream) byte {
	t.Helper()
	value, err := m.At(t.Context(), 0, s)
	require.NoError(t, err)
	return value
}

// useScratch makes a buffer, writes it and frees it.
func useScratch(r mr.MemoryResource[device.Ptr], size int, s *mr.Stream) error {
	b, err := mr.Make[byte](r, size, s)
	if err != nil {
		return err
	}
	return errors.Join(b.Fill(1, s), b.Free())
}

func (r rig) pool() *pool.Pool[device.Ptr] {
	return closing(r.t, must.Get(pool.New(device.New(r.dev), pool.Options{})))
}

func (r rig) pagedPool() *pool.Pool[device.Ptr] {
	return closing(r.t, must.Get(pool.NewPaged(r.dev, pool.Options{Shareable: true})))
}

func (r rig) arena(upstream mr.MemoryResource[device.Ptr]) *pool.Arena[device.Ptr] {
	return closing(r.t, must.Get(pool.NewArena(upstream, mib)))
}

func (r rig) private(upstream mr.MemoryResource[device.Ptr]) *pool.Private[device.Ptr] {
	return closing(r.t, must.Get(pool.NewPrivate(upstream, pool.PrivateOptions{})))
}

func (r rig) view(p device.Ptr, size int) mr.View[byte, device.Ptr] {
	return must.Get(mr.ViewOf[byte](r.dev, p, size))
}

// capture returns a graph of the work that record queues on r.s. The graph is closed when the test ends.
func (r rig) capture(record func() error) *mr.Graph {
	r.t.Helper()
	g, err := r.s.Capture(record)
	require.NoError(r.t, err)
	return closing(r.t, g)
}

// whenIdle calls f as soon as everything else in the bubble has finished or is waiting.
func whenIdle(f func()) {
	go func() {
		synctest.Wait()
		f()
	}()
}

// stream makes one more stream.
func (r rig) stream() *mr.Stream { return mrtest.Stream(r.t, r.dev) }

// volatile wraps r.s as a stream that its owner may destroy at any time.
func (r rig) volatile() *mr.Stream { return must.Get(r.dev.WrapStream(r.s.Handle(), mr.WrapOptions{})) }

// restore restores a checkpoint on r.s, and returns the blocks that this has allocated.
func (r rig) restore(private *pool.Private[device.Ptr], c pool.Checkpoint) []mr.Block[device.Ptr] {
	r.t.Helper()
	_, created, err := private.Restore(c, r.s)
	require.NoError(r.t, err)
	return created
}

// An owner is an arena, a scope or a private pool, with the call that ends all its blocks behind r.s.
type owner struct {
	resource   deviceResource
	end, close func() error
}

var ownerKinds = []string{"arena", "scope", "private pool"}

// owner makes an owner of one of the ownerKinds, which is closed when the test ends.
func (r rig) owner(kind string, upstream deviceResource) owner {
	switch kind {
	case "arena":
		arena := r.arena(upstream)
		return owner{arena, func() error { return arena.Reset(r.s) }, arena.Close}
	case "private pool":
		private := r.private(upstream)
		empty := must.Get(private.Checkpoint())
		return owner{private, func() error {
			_, _, err := private.Restore(empty, r.s)
			return err
		}, private.Close}
	}
	scope := adapt.NewScope(upstream, r.s)
	end := func() error {
		_, err := scope.End()
		return err
	}
	r.t.Cleanup(func() { assert.NoError(r.t, end()) })
	return owner{scope, end, end}
}

// asTenant charges upstream's blocks to a new tenant of a parent that has ample room.
func asTenant(upstream deviceResource, limit, floor int) deviceResource {
	parent := must.Get(adapt.NewBudget(64*mib, adapt.BudgetOptions{}))
	return adapt.Charge(upstream, must.Get(adapt.NewBudget(limit, adapt.BudgetOptions{Parent: parent, Floor: floor})))
}
