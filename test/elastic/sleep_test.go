package elastic

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func (r *rig) sleep() {
	r.Helper()
	require.NoError(r, r.pool.Sleep(r.Context(), r.pinned))
	r.requireAsleep()
}

func (r *rig) requireAsleep() {
	r.Helper()
	require.True(r, r.pool.Asleep())
	stats := r.pool.Stats()
	require.Zero(r, stats.Reserved.Current)
	require.Equal(r, stats.Allocated.Current+stats.Pending, stats.Asleep)
}

func (r *rig) wake() {
	r.Helper()
	require.NoError(r, r.pool.Wake(r.Context()))
	require.False(r, r.pool.Asleep())
	require.Zero(r, r.gpu.Live().HostBytes)
	stats := r.pool.Stats()
	require.Equal(r, stats.Reserved.Current, stats.Allocated.Current+stats.Pending+stats.Cached)
	mapped := 0
	for _, segment := range r.pool.Segments() {
		mapped += segment.Size
	}
	require.Equal(r, stats.Reserved.Current, mapped)
}

func TestSleepingAndWakingFourGiBTakesFewCalls(t *testing.T) {
	const size = 4 * gib / 1000
	for name, c := range map[string]struct{ hole, device int }{
		"side by side": {0, 80 * gib}, "on a full device": {0, 4*gib + 8*mib}, "with holes": {5 * mib, 80 * gib},
	} {
		t.Run(name, func(t *testing.T) {
			r, hole := newRig(t, sim.Config{Capacity: c.device}, pool.Options{}), c.hole
			var blocks, holes []*buffer
			for i := range 1000 {
				blocks, holes = append(blocks, r.make(r.pool, size, r.a)), append(holes, r.make(r.pool, hole, r.a))
				require.NoError(t, part(blocks[i], 0, 256).Fill(byte(i), r.a))
			}
			for _, b := range holes {
				require.NoError(t, b.Free())
			}
			for range 2 {
				before := r.gpu.Calls()
				r.sleep()
				assert.Zero(t, r.gpu.Used(0))
				backup := r.gpu.Live().HostBytes
				r.wake()
				t.Logf("%d driver calls; the backup is %.4f of the live bytes",
					r.gpu.Calls()-before, float64(backup)/(1000*size))
				assert.LessOrEqual(t, r.gpu.Calls()-before, 5000)
				assert.InEpsilon(t, 1000*size, backup, 0.02)
			}
			for i, b := range blocks {
				r.requireFilled(b, 0, 256, byte(i))
			}
		})
	}
}

func TestTheBackupOfTinyBlocksIsNoLargerThanThey(t *testing.T) {
	r := plainRig(t)
	for range 100 {
		r.filled(r.pool, 10, 1)
	}
	counter := adapt.Count(r.pinned)
	require.NoError(t, r.pool.Sleep(t.Context(), counter))
	assert.Equal(t, 1000, counter.Stats().Live.Current)
}

func TestWhileAsleepOnlyFreesWork(t *testing.T) {
	eachStack(t, func(r *rig, top resource) {
		sleeper, _ := mr.As[interface {
			Sleep(context.Context, mr.MemoryResource[pinned.Ptr]) error
			Wake(context.Context) error
		}](top)
		if sleeper == nil { // it is below a junction
			sleeper = r.pool
		}
		kept, freed, cache := r.filled(top, 3*mib, 1), r.filled(top, 40*mib, 2), r.growable(top, 9*mib, gib, r.a)
		other := r.filled(device.New(r.dev), 3*mib, 3)
		require.NoError(r, cache.Fill(4, r.a))
		bare := must.Get(mr.ViewOf[byte](nil, kept.Ptr(), 3*mib))
		g := r.capture(r.a, func() error { return mr.Copy(other, kept, r.a) })
		for range 2 {
			require.NoError(r, sleeper.Sleep(r.Context(), r.pinned))
		}
		assert.LessOrEqual(r, r.gpu.Used(0), 4*mib)

		_, makeErr := mr.Make[byte](top, 2*kib, r.a)
		_, growableErr := mr.MakeGrowable[byte](r.Context(), top, 0, mib, r.a)
		_, cloneErr := kept.Clone(r.Context(), r.a)
		for i, err := range []error{
			makeErr, growableErr, cloneErr, g.Launch(r.a), kept.Fill(0, r.a), kept.Fill(0, nil), bare.Fill(0, r.a),
			mr.Copy(other, kept, r.a), mr.Copy(kept, other, nil), kept.UseOn(r.b), cache.Fill(0, r.a),
			kept.Upload(r.Context(), make([]byte, 3*mib), r.a), kept.Download(r.Context(), make([]byte, 3*mib), nil),
			freed.Resize(r.Context(), 41*mib, r.a), cache.Resize(r.Context(), 9*mib+1, r.a),
		} {
			require.ErrorIs(r, err, mr.ErrAsleep, i)
		}
		require.NoError(r, errors.Join(freed.Free(), mr.Trim(r.Context(), top, 0), other.Fill(0, r.a)))
		r.resize(cache, 3*mib, r.a)

		for range 2 {
			require.NoError(r, sleeper.Wake(r.Context()))
		}
		assert.LessOrEqual(r, r.gpu.Used(0), 12*mib, "what was freed is not mapped again")
		assert.Zero(r, r.gpu.Live().HostBytes)
		require.NoError(r, g.Launch(r.a))
		r.requireFilled(other, 0, 3*mib, 1)
		r.requireFilled(cache, 0, 3*mib, 4)
		r.resize(cache, 20*mib, r.a)
		require.NoError(r, errors.Join(cache.Fill(5, r.a), r.make(top, 50*mib, r.a).Fill(6, r.a)))
		r.requireFilled(kept, 0, 3*mib, 1)
	})
}

func TestDroppedContentsComeBackAsZeros(t *testing.T) {
	r := plainRig(t)
	b, cache := r.filled(adapt.Guard(r.pool), 3*mib, 1), r.growable(r.pool, mib, gib, r.a)
	require.NoError(t, r.pool.Sleep(t.Context(), nil))
	r.requireAsleep()
	assert.Zero(t, r.gpu.Live().HostBytes)
	r.wake()
	r.requireFilled(b, 0, 3*mib, 0)
	r.requireFilled(cache, 0, mib, 0)
	require.NoError(t, b.Free(), "the lost guards are no overrun")

	require.NoError(t, cache.Fill(2, r.a))
	r.sleep()
	r.wake()
	r.requireFilled(cache, 0, mib, 2)
}

func TestASleepWaitsForTheWorkOfEveryKindOfStream(t *testing.T) {
	for name, open := range map[string]func(*rig) *mr.Stream{
		"its own": func(r *rig) *mr.Stream { return r.b },
		"another reference's": func(r *rig) *mr.Stream {
			dev := must.Get(mr.OpenDriver(r.gpu, 0))
			r.atEnd(dev.Close)
			return mrtest.Stream(r, dev)
		},
		"volatile": func(r *rig) *mr.Stream {
			return must.Get(r.dev.WrapStream(r.foreignStream(), mr.WrapOptions{}))
		},
		"another device's": func(r *rig) *mr.Stream { return mrtest.Stream(r, r.devs[1]) },
	} {
		for _, bare := range []bool{false, true} {
			t.Run(fmt.Sprint(name, " ", bare), func(t *testing.T) {
				r := newRig(t, sim.Config{Devices: 2}, pool.Options{})
				s := open(r)
				b, from := r.filled(r.pool, mib, 1), r.make(device.New(s.Device()), mib, nil)
				require.NoError(t, from.Fill(2, nil))
				r.sync()
				to, release := part(b, 0, mib), r.hold(s)
				if bare {
					to = must.Get(mr.ViewOf[byte](r.dev, b.Ptr(), mib))
				}
				require.NoError(t, mr.Copy(to, from, s))

				r.requireWaits(func(ctx context.Context) error { return r.pool.Sleep(ctx, r.pinned) })
				assert.False(t, r.pool.Asleep())
				r.filled(r.pool, mib, 3)
				release()
				r.sleep()
				r.wake()
				r.requireFilled(b, 0, mib, 2)
			})
		}
	}
}

func (r *rig) foreignStream() driver.Stream {
	handle := must.Get(r.dev.Driver().NewStream(0))
	r.atEnd(func() error { return r.dev.Driver().DestroyStream(handle) })
	return handle
}

func TestPrivatePoolsAndTheirGraphsFollow(t *testing.T) {
	r := plainRig(t)
	private := must.Get(pool.NewPrivate(adapt.Cast[device.Ptr](r.pool), pool.PrivateOptions{}))
	nested := must.Get(pool.New(adapt.Spill(r.pool, managed.New(r.dev)), pool.Options{}))
	arena := must.Get(pool.NewArena(nested, kib))
	for _, closer := range []io.Closer{private, nested, arena} {
		r.atEnd(closer.Close)
	}
	require.NoError(t, r.make(nested, kib, r.a).Free()) // so that its next request could take the fast path
	out := r.make(device.New(r.dev), mib, r.a)
	input, inputLayout := must.Get(r.pool.Allocate(mr.Layout{Size: mib}, r.a)), mr.Layout{Size: mib}
	inputView := must.Get(mr.ViewOf[byte](r.dev, input, mib))
	require.NoError(t, inputView.Fill(9, r.a))

	scratchOnly := r.capture(r.a, func() error {
		l := mr.Layout{Size: 64 * mib}
		return private.Deallocate(must.Get(private.Allocate(l, r.a)), l, r.a)
	})
	g := r.capture(r.a, func() error {
		scratch := must.Get(mr.Make[byte](private, mib, r.a))
		return errors.Join(mr.Copy(scratch, inputView, r.a), mr.Copy(out, scratch, r.a), scratch.Free(),
			r.pool.Deallocate(input, inputLayout, r.a))
	})
	r.sleep()
	assert.Equal(t, mib+kib, r.gpu.Live().HostBytes, "the input that the graph holds and the arena, but no scratch")
	for _, follower := range []resource{private, nested, arena} {
		_, err := follower.Allocate(mr.Layout{Size: kib}, r.a)
		require.ErrorIs(t, err, mr.ErrAsleep)
	}
	require.ErrorIs(t, scratchOnly.Launch(r.a), mr.ErrAsleep)

	r.wake()
	require.NoError(t, g.Launch(r.a))
	r.requireFilled(out, 0, mib, 9)
	r.filled(private, mib, 1)
}

func TestAGraphThatWasGivenThePointerIsRefused(t *testing.T) {
	r := plainRig(t)
	b, multi := r.make(r.pool, mib, r.a), adapt.MultiStream(r.pool)
	other := r.make(multi, mib, r.a)
	p := other.Ptr()
	graphs := []*mr.Graph{
		r.capture(r.a, func() error { b.Ptr(); return nil }),
		r.capture(r.b, func() error { return b.UseOn(r.b) }),
		r.capture(r.b, func() error { return multi.UseOn(p, r.b) }),
	}
	unrelated := r.capture(r.a, func() error { return nil })
	r.sleep()
	for i, g := range graphs {
		require.ErrorIs(t, g.Launch(r.a), mr.ErrAsleep, i)
	}
	require.NoError(t, unrelated.Launch(r.a))
	r.wake()
}

func TestAWakeThatDoesNotFitHoldsNothing(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 256 * mib}, pool.Options{})
	b := r.filled(r.pool, 150*mib, 1)
	r.sleep()
	rival := r.make(device.New(r.dev), 150*mib, nil)
	refusal, _ := errors.AsType[*mr.OutOfMemoryError](r.pool.Wake(t.Context()))
	require.NotNil(t, refusal)
	assert.Equal(t, [2]any{"device", 150 * mib}, [2]any{refusal.Layer, refusal.Requested})
	r.requireAsleep()
	require.NoError(t, rival.Free())
	r.wake()
	r.requireFilled(b, 0, 150*mib, 1)
}

// Each driver call of a sleep and a wake fails in turn, once or from then on.
func TestNoFailureLosesContentsOrMemory(t *testing.T) {
	for _, sticky := range []bool{false, true} {
		for nth, hit := 1, true; hit; nth++ {
			t.Run(fmt.Sprint(sticky, nth), func(t *testing.T) {
				r := plainRig(t)
				first, hole, second := r.filled(r.pool, 3*mib, 1), r.filled(r.pool, 8*mib, 0), r.filled(r.pool, kib, 2)
				cache := r.growable(r.pool, 3*mib, gib, r.a)
				ended := r.growable(r.pool, mib, mib, r.a)
				require.NoError(t, errors.Join(hole.Free(), cache.Fill(3, r.a), ended.Free()))
				r.sync()

				before, mend := r.gpu.Calls(), r.gpu.Inject(sim.Fault{Nth: nth, Sticky: sticky})
				if err := r.pool.Sleep(t.Context(), r.pinned); err == nil {
					assert.Zero(t, r.gpu.Used(0))
					if err := r.pool.Wake(t.Context()); err != nil {
						assert.True(t, r.pool.Asleep())
						assert.True(t, sticky || r.gpu.Used(0) == 0, "it holds %d bytes", r.gpu.Used(0))
					}
				}
				hit = r.gpu.Calls()-before >= nth
				mend()

				r.wake()
				r.requireFilled(first, 0, 3*mib, 1)
				r.requireFilled(second, 0, kib, 2)
				r.requireFilled(cache, 0, 3*mib, 3)
				r.sleep()
				assert.Zero(t, r.gpu.Used(0))
			})
		}
	}
}

func TestASleepThatIsRefusedLeavesThePoolAwake(t *testing.T) {
	r := plainRig(t)
	b := r.filled(r.pool, mib, 1)
	require.ErrorIs(t, r.pool.Sleep(t.Context(), adapt.Limit(r.pinned, kib)), mr.ErrOutOfMemory)
	stranger, _ := mrtest.Device(t)
	require.ErrorIs(t, r.pool.Sleep(t.Context(), pinned.New(stranger)), mr.ErrWrongDevice)
	_, end, err := mr.Export(r.pool, b.Ptr())
	require.NoError(t, err)
	require.ErrorContains(t, r.pool.Sleep(t.Context(), nil), "exported")
	require.NoError(t, end())
	r.requireFilled(b, 0, mib, 1)

	chunks := must.Get(caching.New(r.dev, caching.Options{Backing: caching.Chunks}))
	r.atEnd(chunks.Close)
	require.ErrorIs(t, chunks.Sleep(t.Context(), nil), mr.ErrUnsupported)
	require.ErrorIs(t, chunks.Wake(t.Context()), mr.ErrUnsupported)
	inner, _ := mr.As[*pool.Pool[device.Ptr]](chunks)
	require.ErrorIs(t, inner.Sleep(t.Context(), nil), mr.ErrUnsupported)
}

func TestCachingSleepsOnlyWithNoUncachedBlock(t *testing.T) {
	r := plainRig(t)
	a := must.Get(caching.New(r.dev, caching.Options{}))
	r.atEnd(a.Close)
	a.SetCaching(false)
	b := r.make(a, mib, r.a)
	require.ErrorIs(t, a.Sleep(t.Context(), nil), mr.ErrUnsupported)
	require.NoError(t, errors.Join(b.Free(), a.Sleep(t.Context(), nil)))
	assert.True(t, a.Asleep())
	_, err := a.Allocate(mr.Layout{Size: kib}, r.a)
	require.ErrorIs(t, err, mr.ErrAsleep)
}

func TestAPoolThatIsClosedAsleepLeavesNothing(t *testing.T) {
	r := plainRig(t)
	b, cache := r.filled(r.pool, mib, 1), r.growable(r.pool, mib, gib, r.a)
	l := mr.Layout{Size: mib}
	held := must.Get(r.pool.Allocate(l, r.a))
	g := r.capture(r.a, func() error { return r.pool.Deallocate(held, l, r.a) })
	r.sleep()
	require.ErrorIs(t, r.pool.Close(), mr.ErrLiveBlocks)
	assert.Zero(t, r.gpu.Live().HostBytes)
	require.ErrorIs(t, r.pool.Wake(t.Context()), mr.ErrClosed)
	require.NoError(t, errors.Join(b.Free(), cache.Free()))
	require.ErrorContains(t, r.pool.Close(), "graph")
	require.NoError(t, errors.Join(g.Close(), r.pool.Close()))
	assert.Zero(t, r.gpu.Live().Reservations)
}

func TestWorkThatRacesWithSleepSucceedsOrIsRefused(t *testing.T) {
	r := newRig(t, sim.Config{}, pool.Options{IdleTimeout: time.Millisecond})
	var workers sync.WaitGroup
	var rounds atomic.Int64
	ctx, stop := context.WithCancel(t.Context())
	insist := func(call func() error) {
		err := call()
		for ; errors.Is(err, mr.ErrAsleep); err = call() {
			runtime.Gosched()
		}
		assert.NoError(t, err)
	}
	for worker := range 4 {
		s := mrtest.Stream(t, r.dev)
		cache, random := r.growable(r.pool, kib, 32*mib, s), rand.New(rand.NewPCG(uint64(worker), 1))
		workers.Go(func() {
			for value := byte(1); ctx.Err() == nil; value++ {
				var b *buffer
				size, got := kib+random.IntN(5*mib), byte(0)
				insist(func() (err error) { b, err = mr.Make[byte](r.pool, size/2, s); return err })
				insist(func() error { return b.Resize(t.Context(), size, s) })
				insist(func() error { return cache.Resize(t.Context(), size, s) })
				insist(func() error { return part(b, size-1, size).Fill(value, s) })
				insist(func() error { return mr.Copy(part(cache, size-1, size), part(b, size-1, size), s) })
				assert.NoError(t, b.Free())
				insist(func() (err error) { got, err = cache.At(t.Context(), size-1, s); return err })
				assert.Equal(t, value, got)
				rounds.Add(1)
			}
		})
	}
	for range 40 {
		for before := rounds.Load(); rounds.Load() < before+2; {
			runtime.Gosched()
		}
		assert.NoError(t, r.pool.Sleep(t.Context(), r.pinned))
		assert.Zero(t, r.gpu.Used(0))
		assert.NoError(t, r.pool.Wake(t.Context()))
	}
	stop()
	workers.Wait()
}

func TestAWakeDoesNotWaitForOtherWorkToFreeItsBackup(t *testing.T) {
	r := newRig(t, sim.Config{FreeWaits: true}, pool.Options{})
	b, other := r.filled(r.pool, mib, 1), r.make(device.New(r.dev), mib, r.b)
	r.sleep()
	release := r.hold(r.b)
	require.NoError(t, other.Fill(0, r.b))
	require.NoError(t, errors.Join(r.pool.Wake(t.Context()), r.pool.Wake(t.Context())))
	r.requireFilled(b, 0, mib, 1)
	release()
	require.NoError(t, r.pool.Sleep(t.Context(), nil))
	assert.Zero(t, r.gpu.Live().HostBytes)
}
