package mrtest_test

// The CPU's own loads and stores, on memory that queued work uses.

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func (p *program) pinnedPool() *pool.Pool[pinned.Ptr] {
	return closed(p, must.Get(pool.New(pinned.New(p.dev), pool.Options{})))
}

// holding returns a buffer with a text in it, which is freed when the test ends.
func holding[P mr.Pointer](p *program, r mr.MemoryResource[P], text string) *mr.Buffer[byte, P] {
	b := must.Get(mr.Make[byte](r, len(text), p.s))
	p.Cleanup(func() { must.Do(b.Free()) })
	must.Do(b.Upload(p.Context(), []byte(text), p.s))
	return b
}

// letRun lets a stream's work complete, as a pool may see it do, though the program has not waited.
func (p *program) letRun(s *mr.Stream) {
	var queue mr.FenceQueue[int]
	queue.Add(must.Get(s.ReuseFence()), 1)
	must.Do(queue.Wait(p.Context()))
}

func TestTheCPUWritesUnderQueuedWork(t *testing.T) {
	for name, queue := range map[string]func(p *program, host *mr.Buffer[byte, pinned.Ptr]) error{
		"a copy from there": func(p *program, host *mr.Buffer[byte, pinned.Ptr]) error {
			return mr.Copy(holding(p, device.New(p.dev), "...."), host, p.s)
		},
		"a fill": func(p *program, host *mr.Buffer[byte, pinned.Ptr]) error { return host.Fill('.', p.s) },
	} {
		t.Run(name, func(t *testing.T) {
			mistake{"race on 4 bytes(?s:.*)the CPU wrote to them, from offset 1", func(p *program, wrong bool) {
				staging := holding(p, p.pinnedPool(), "old!")
				must.Do(queue(p, staging))
				if p.letRun(p.s); !wrong {
					must.Do(p.s.Synchronize(p.Context()))
				}
				copy(mr.Elements(staging), "one!")
			}}.check(t, nil)
		})
	}
}

func TestTheCPUWritesToARegisteredSliceUnderQueuedWork(t *testing.T) {
	mistake{"race on 4 bytes(?s:.*)the CPU wrote", func(p *program, wrong bool) {
		memory := make([]byte, 4096)
		staging := closed(p, must.Get(pinned.Register(p.dev, memory, pinned.RegisterOptions{})))
		must.Do(mr.Copy(holding(p, p.paged(), "...."), must.Get(mr.ViewOf[byte](p.dev, staging.Ptr(), 4)), p.s))
		p.letRun(p.s)
		memory[choose(wrong, 3, 4)] = 1
	}}.check(t, nil)
}

func TestAQueuedWriteReachesTheCPUOnlyOnceItHasWaited(t *testing.T) {
	for name, wait := range map[string]func(p *program, result *mr.Buffer[byte, managed.Ptr]) error{
		"the stream": func(p *program, _ *mr.Buffer[byte, managed.Ptr]) error { return p.s.Synchronize(p.Context()) },
		"the device": func(p *program, _ *mr.Buffer[byte, managed.Ptr]) error { return p.dev.Synchronize(p.Context()) },
		"a stream that has waited": func(p *program, _ *mr.Buffer[byte, managed.Ptr]) error {
			return errors.Join(p.other.WaitStream(p.s), p.other.Synchronize(p.Context()))
		},
		"a queue of fences": func(p *program, _ *mr.Buffer[byte, managed.Ptr]) error {
			var queue mr.FenceQueue[int]
			queue.Add(must.Get(p.s.Fence()), 1)
			return errors.Join(queue.Wait(p.Context()), queue.Sweep(func(int) {}))
		},
		"the buffer": func(p *program, result *mr.Buffer[byte, managed.Ptr]) error {
			_, err := result.At(p.Context(), 0, nil)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := newProgram(t)
			result := holding(p, closed(p, must.Get(pool.New(managed.New(p.dev), pool.Options{}))), "old!")
			must.Do(mr.Copy(result, holding(p, device.New(p.dev), "new!"), p.s))
			p.letRun(p.s)
			require.Equal(t, "old!", string(mr.Elements(result)))
			must.Do(wait(p, result))
			require.Equal(t, "new!", string(mr.Elements(result)))
		})
	}
}

func TestTheCPUMayReadWhatItHasWaitedForWhileLaterWorkReadsItToo(t *testing.T) {
	p := newProgram(t)
	staging, onward := holding(p, p.pinnedPool(), "old!"), holding(p, device.New(p.dev), "....")
	must.Do(staging.Fill('x', p.s))
	filled, release := must.Get(p.s.Fence()), p.gpu.Hold(p.s.Handle())
	must.Do(errors.Join(mr.Copy(onward, staging, p.s), filled.Wait(t.Context())))
	require.Equal(t, "xxxx", string(mr.Elements(staging)))
	release()
	require.EqualValues(t, 'x', must.Get(onward.At(t.Context(), 3, p.s)))
}

func TestTheNextOwnerOfAPinnedBlockNeedsNoWait(t *testing.T) {
	p := newProgram(t)
	staging := closed(p, must.Get(pool.New(pinned.New(p.dev), pool.Options{MaxSize: mr.DefaultAlign})))
	first := holding(p, staging, "old!")
	address := first.Ptr()
	must.Do(errors.Join(first.Fill('x', p.s), first.Free()))
	p.letRun(p.s)
	next := must.Get(mr.Make[byte](staging, 4, nil))
	defer next.Free()
	require.Equal(t, address, next.Ptr())
	copy(mr.Elements(next), "mine")
	must.Do(p.s.Synchronize(t.Context()))
	require.Equal(t, "mine", string(mr.Elements(next)))
}

// A reusing resource has the next owner take a block, and write to it, before the block's free has returned.
type reusing struct {
	*pool.Pool[pinned.Ptr]
	next func()
}

func (r reusing) Deallocate(p pinned.Ptr, l mr.Layout, s *mr.Stream) error {
	defer r.next()
	return r.Pool.Deallocate(p, l, s)
}

func TestTheNextOwnerMayComeBeforeAWatchedFreeReturns(t *testing.T) {
	p := newProgram(t)
	staging := closed(p, must.Get(pool.New(pinned.New(p.dev), pool.Options{MaxSize: mr.DefaultAlign})))
	var next *mr.Buffer[byte, pinned.Ptr]
	first := holding(p, mrtest.Watch(reusing{staging, func() {
		next = must.Get(mr.Make[byte](staging, 4, nil))
		copy(mr.Elements(next), "mine")
	}}), "old!")
	must.Do(errors.Join(first.Fill('x', p.s), first.Free()))
	defer next.Free()
	require.Equal(t, "mine", string(mr.Elements(next)))
}

func TestAnUploadDoesNotCountAsAWaitForTheNeighbouringBlock(t *testing.T) {
	p := newProgram(t)
	staging := p.pinnedPool()
	result, neighbour := holding(p, staging, "old!"), holding(p, staging, "....")
	must.Do(result.Fill('x', p.s))
	p.letRun(p.s)
	must.Do(neighbour.Upload(t.Context(), []byte("next"), p.other))
	require.Equal(t, "old!", string(mr.Elements(result)))
}

func TestADownloadDoesNotCountAsAWaitForWorkThatReadsTheSameBytes(t *testing.T) {
	mistake{"race on 4 bytes(?s:.*)the CPU wrote", func(p *program, wrong bool) {
		staging := holding(p, p.pinnedPool(), "old!")
		must.Do(mr.Copy(holding(p, device.New(p.dev), "...."), staging, p.s))
		p.letRun(p.s)
		must.Get(staging.At(p.Context(), 0, choose(wrong, p.other, p.s)))
		copy(mr.Elements(staging), "new!")
	}}.check(t, nil)
}

func TestAGuardMayPoisonABlockThatItHasFoundIdle(t *testing.T) {
	p := newProgram(t)
	for _, upstream := range []mr.MemoryResource[pinned.Ptr]{pinned.New(p.dev), p.pinnedPool()} {
		staging := holding(p, adapt.Guard(upstream), "old!")
		must.Do(staging.Fill('x', p.s))
		p.letRun(p.s)
		must.Do(staging.Free())
	}
}

// A rewinding arena has one block, and hands it out again with no free once the work on it is done.
type rewinding struct {
	mr.MemoryResource[pinned.Ptr]
	block pinned.Ptr
}

func (r rewinding) Upstream() mr.MemoryResource[pinned.Ptr] { return r.MemoryResource }

func (r rewinding) Allocate(mr.Layout, *mr.Stream) (pinned.Ptr, error) { return r.block, nil }

func TestTheNextOwnerInAWatchedArenaNeedsNoWait(t *testing.T) {
	p := newProgram(t)
	upstream := pinned.New(p.dev)
	arena := mrtest.Watch(rewinding{upstream, holding(p, upstream, "....").Ptr()}, mrtest.Arena)
	next := func() mr.View[byte, pinned.Ptr] {
		return must.Get(mr.ViewOf[byte](p.dev, must.Get(arena.Allocate(mr.Layout{Size: 4}, nil)), 4))
	}
	must.Do(next().Fill('x', p.s))
	p.letRun(p.s)
	mine := mr.Elements(next())
	copy(mine, "mine")
	must.Do(p.s.Synchronize(t.Context()))
	require.Equal(t, "mine", string(mine))
}

func TestTheCPUMayReuseWhatALostDeviceWasUsing(t *testing.T) {
	for _, finished := range []bool{false, true} {
		devices, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
		p := &program{T: t, dev: devices[0], gpu: gpu, s: mrtest.Stream(t, devices[0])}
		lost, onward := mrtest.Stream(t, devices[1]), holding(p, device.New(p.dev), "....")
		staging := must.Get(mr.ViewOf[byte](p.dev, holding(p, pinned.New(p.dev), "old!").Ptr(), 4))
		if !finished {
			gpu.Hold(lost.Handle())
		}
		if must.Do(staging.Fill('x', lost)); finished {
			p.letRun(lost)
		}
		gpu.Inject(sim.Fault{Call: sim.CallRecord, Lost: true})
		require.ErrorIs(t, lost.Synchronize(t.Context()), mr.ErrDeviceLost)

		copy(mr.Elements(staging), "mine")
		must.Do(mr.Copy(onward, staging, p.s))
		require.EqualValues(t, 'm', must.Get(onward.At(t.Context(), 0, p.s)))
		gpu.ReleaseAll()
		require.Equal(t, "mine", string(mr.Elements(staging)))
	}
}

// The time of a step must not grow with the number of copies that nobody has waited for.
func BenchmarkCopyFromPinnedMemoryWithNoWait(b *testing.B) {
	dev, _ := mrtest.Device(b)
	s, r := mrtest.Stream(b, dev), must.Get(pool.NewPaged(dev, pool.Options{}))
	defer r.Close()
	weights := must.Get(mr.Make[byte](pinned.New(dev), 4, s))
	defer weights.Free()
	for b.Loop() {
		onDevice := must.Get(mr.Make[byte](r, 4, s))
		must.Do(errors.Join(mr.Copy(onDevice, weights, s), onDevice.Free()))
	}
}
