package elastic

import (
	"bytes"
	"context"
	"encoding/csv"
	"errors"
	"io"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestGrowingToFourGiBCopiesNothingAndWastesLittle(t *testing.T) {
	r := plainRig(t)
	b := r.growable(adapt.Limit(r.pool, 4*gib), 0, 4*gib, r.a)
	start := b.Ptr()
	require.NotZero(t, start)
	require.Zero(t, r.gpu.Used(0))

	before, worst := r.gpu.Calls(), 0.0
	requireLittleSlack := func(size int) {
		slack := r.gpu.Used(0) - size
		if worst = max(worst, float64(slack)/float64(max(size/16, 4*mib))); worst > 1 || b.Ptr() != start {
			t.Fatalf("at %d bytes it holds %d more, at %#x", size, slack, b.Ptr())
		}
	}
	for size := 128 * kib; size <= 4*gib; size += 128 * kib {
		if err := b.Resize(t.Context(), size, r.a); err != nil {
			t.Fatal(err)
		}
		requireLittleSlack(size)
	}
	t.Logf("%d pieces, %d driver calls, %.3f of the slack allowed",
		r.gpu.CallsTo(sim.CallNewPage), r.gpu.Calls()-before, worst)
	assert.Zero(t, r.gpu.CallsTo(sim.CallCopy))
	assert.LessOrEqual(t, r.gpu.CallsTo(sim.CallNewPage), 120)
	assert.LessOrEqual(t, r.gpu.Calls()-before, 500)

	for size := 4 * gib; size > 0; size = size * 2 / 3 {
		r.resize(b, size, r.a)
		r.trim()
		requireLittleSlack(size)
	}
}

func TestABufferThatIsMadeLargeShrinksAsFarAsOneThatGrew(t *testing.T) {
	r := plainRig(t)
	b := r.growable(r.pool, 4*gib, 4*gib, r.a)
	r.resize(b, 100*mib, r.a)
	r.trim()
	assert.LessOrEqual(t, r.gpu.Used(0), 100*mib*17/16)
}

func TestAThousandGrowableBuffersFitOnePool(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 4 * gib}, pool.Options{})
	var all []*buffer
	for i := range 1000 {
		all = append(all, r.growable(r.pool, kib, gib, r.a))
		require.NoError(t, all[i].Fill(byte(i), r.a))
	}
	r.resize(all[500], gib, r.a)
	for i, b := range all {
		r.requireFilled(b, 0, kib, byte(i))
	}
	assert.Equal(t, 1000, r.pool.Stats().Blocks.Current)
}

func TestACacheForEachRequestCostsNoMappingOnceWarm(t *testing.T) {
	r := plainRig(t)
	serve := func() {
		var caches [3]*buffer
		for i := range caches {
			caches[i] = r.growable(r.pool, 0, gib, r.a)
		}
		for size := mib; size <= 100*mib; size += mib {
			for _, b := range caches {
				r.resize(b, size, r.a)
			}
		}
		for _, b := range caches {
			require.NoError(t, b.Free())
		}
	}
	serve()
	before := r.gpu.Calls()
	serve()
	assert.LessOrEqual(t, r.gpu.Calls()-before, 3*3, "an event for each free")
}

func TestGrowingAndShrinkingMakeNoGoAllocationOnceWarm(t *testing.T) {
	paged := must.Get(pool.NewPaged(testgpu.Polled(t, sim.Config{}).Device(0), pool.Options{}))
	defer paged.Close()
	b, size := must.Get(mr.MakeGrowable[byte](t.Context(), adapt.Limit(paged, gib), 2*mib, gib, nil)), mib
	defer b.Free()
	must.Do(b.Resize(t.Context(), size, nil))
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		size += 256
		must.Do(b.Resize(context.Background(), size, nil))
	}))
}

// stacks are the ways to put adaptors over a paged pool.
var stacks = map[string]func(*rig) resource{
	"pool":    func(r *rig) resource { return r.pool },
	"watched": func(r *rig) resource { return mrtest.Watch(r.pool) },
	"align":   func(r *rig) resource { return adapt.Align(r.pool, 4*mib, mib) },
	"cast":    func(r *rig) resource { return adapt.Cast[device.Ptr](r.pool) },
	"count":   func(r *rig) resource { return adapt.Count(r.pool) },
	"guard":   func(r *rig) resource { return adapt.Guard(r.pool) },
	"inject":  func(r *rig) resource { return adapt.Inject(r.pool, adapt.Faults{}) },
	"retry":   func(r *rig) resource { return adapt.Retry(r.pool, 1, nil) },
	"zero":    func(r *rig) resource { return adapt.Zero(r.pool) },
	"scope":   func(r *rig) resource { return adapt.NewScope(r.pool, r.a) },
	"ordered": func(r *rig) resource { return adapt.StreamOrdered(r.pool) },
	"multi":   func(r *rig) resource { return adapt.MultiStream(r.pool) },
	"spill":   func(r *rig) resource { return adapt.Spill(r.pool, managed.New(r.dev)) },
	"second choice": func(r *rig) resource {
		return adapt.Fallback(adapt.Limit(device.New(r.dev), 0), r.pool)
	},
	"route": func(r *rig) resource {
		return must.Get(pool.Route(r.pool, pool.Bin[device.Ptr]{MaxSize: kib, Resource: device.New(r.dev)}))
	},
	"all over a scope": func(r *rig) resource {
		return adapt.Count(adapt.Zero(adapt.Align(adapt.MultiStream(adapt.NewScope(r.pool, r.b)), kib, 0)))
	},
	"caching": func(r *rig) resource {
		a := must.Get(caching.New(r.dev, caching.Options{}))
		r.atEnd(a.Close)
		return a
	},
}

func eachStack(t *testing.T, test func(*rig, resource)) {
	for name, build := range stacks {
		t.Run(name, func(t *testing.T) {
			r := plainRig(t)
			test(r, build(r))
		})
	}
}

func TestEveryLayerSeesEachChangeOfSize(t *testing.T) {
	eachStack(t, func(r *rig, below resource) {
		budget, tracker := must.Get(adapt.NewBudget(20*mib, adapt.BudgetOptions{})), new(adapt.Tracker)
		counter := adapt.Count(adapt.Observe(adapt.Charge(below, budget), tracker))
		b := r.growable(counter, 0, 64*mib, r.a)
		start := b.Ptr()
		for _, size := range []int{kib, 9 * mib, 20 * mib, 3 * mib, 0, 5 * mib} {
			before := b.Len()
			r.resize(b, size, r.a)
			require.Equal(r, start, b.Ptr())
			if size > before {
				require.NoError(r, part(b, before, size).Fill(7, r.a))
			}
			if size > 0 {
				r.requireFilled(b, 0, size, 7)
				require.Len(r, tracker.Live(), 1)
				assert.Equal(r, size, tracker.Live()[0].Layout.Size)
			}
			assert.Equal(r, size, budget.Stats().Live)
			assert.Equal(r, size, counter.Stats().Live.Current)
			stats, _ := mr.StatsOf(below)
			assert.Equal(r, [2]int{1, size}, [2]int{stats.Blocks.Current, stats.Live.Current})
			assert.Equal(r, stats.Reserved.Current, stats.Allocated.Current+stats.Pending+stats.Cached)
			block, _ := mr.Lookup(counter, start)
			assert.Equal(r, mr.Layout{Size: size, Room: 64 * mib}, block.Layout)
		}

		require.ErrorIs(r, b.Resize(r.Context(), 21*mib, r.a), mr.ErrOutOfMemory)
		require.ErrorIs(r, b.Resize(r.Context(), 65*mib, r.a), mr.ErrInvalidLayout)
		require.ErrorIs(r, b.Resize(r.Context(), -1, r.a), mr.ErrInvalidLayout)
		assert.Equal(r, 5*mib, b.Len())
		assert.Equal(r, 1, counter.Stats().Failures)

		require.NoError(r, b.Free())
		assert.Zero(r, budget.Stats().Used)
		assert.Equal(r, 20*mib, budget.Stats().Peak)
		assert.NoError(r, tracker.Leaks())
		require.NoError(r, mr.Trim(r.Context(), counter, 0))
		assert.Zero(r, r.gpu.Used(0))
	})
}

func TestATenantsNewBytesComeClearedOnEveryStream(t *testing.T) {
	r := plainRig(t)
	root := must.Get(adapt.NewBudget(gib, adapt.BudgetOptions{}))
	secret := r.growable(r.pool, 8*mib, 64*mib, r.a)
	require.NoError(t, errors.Join(secret.Fill(0x55, r.a), secret.Free()))
	r.sync()

	tenant := adapt.Charge(r.pool, must.Get(adapt.NewBudget(gib, adapt.BudgetOptions{Parent: root})))
	b, out := r.growable(tenant, 0, 64*mib, nil), r.filled(r.pool, 8*mib, 1)
	r.sync()
	release := r.hold(r.a)
	r.resize(b, 8*mib, r.a)
	require.NoError(t, mr.Copy(out, b, r.b))
	release()
	r.requireFilled(out, 0, 8*mib, 0)
}

// An unaware adaptor was written before there was resizing.
type unaware struct{ resource }

func (u unaware) Upstream() resource { return u.resource }

// An embedding adaptor is as unaware, but inherits the pool's Resize.
type embedding struct{ *pool.Pool[device.Ptr] }

// A forgetful adaptor passes on only the size.
type forgetful struct{ resource }

func (f forgetful) Allocate(l mr.Layout, s *mr.Stream) (device.Ptr, error) {
	return f.resource.Allocate(mr.Layout{Size: l.Size}, s)
}

func (f forgetful) Deallocate(p device.Ptr, l mr.Layout, s *mr.Stream) error {
	return f.resource.Deallocate(p, mr.Layout{Size: l.Size}, s)
}

func TestAStackThatCannotPageSaysSo(t *testing.T) {
	r := plainRig(t)
	chunks := must.Get(pool.New(device.New(r.dev), pool.Options{}))
	async := must.Get(device.NewAsync(r.dev, device.AsyncOptions{}))
	private, arena := must.Get(pool.NewPrivate(r.pool, pool.PrivateOptions{})), must.Get(pool.NewArena(r.pool, mib))
	fixed := must.Get(pool.NewFixed(r.pool, pool.FixedOptions{}))
	for _, closer := range []io.Closer{chunks, async, private, arena, fixed} {
		r.atEnd(closer.Close)
	}
	for _, below := range []resource{
		device.New(r.dev), chunks, async, private, arena, fixed, unaware{r.pool}, embedding{r.pool}, forgetful{r.pool},
		adapt.Fallback(chunks, async),
	} {
		for _, size := range []int{0, kib} {
			_, err := mr.MakeGrowable[byte](t.Context(), adapt.Limit(below, gib), size, mib, r.a)
			require.ErrorIs(t, err, mr.ErrUnsupported, "%T", below)
			assert.ErrorContains(t, err, "cannot page")
		}
	}
	assert.Equal(t, 1, r.pool.Stats().Blocks.Current, "only the arena's chunk")
}

func TestMakeGrowableRefusesBadLengths(t *testing.T) {
	r := plainRig(t)
	for _, lengths := range [][2]int{{-1, 10}, {11, 10}, {0, -1}, {0, math.MaxInt}} {
		_, err := mr.MakeGrowable[int32](t.Context(), r.pool, lengths[0], lengths[1], r.a)
		require.ErrorIs(t, err, mr.ErrInvalidLayout)
	}
	_, err := mr.MakeGrowable[byte](t.Context(), r.pool, 0, 1<<61, r.a)
	require.ErrorContains(t, err, "addresses ran out")
	_, err = mr.MakeGrowable[byte](t.Context(), r.pool, 100*gib, 100*gib, r.a)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	assert.Zero(t, r.gpu.Used(0))
}

func TestShrinkingGivesMemoryBackBehindEveryStreamsWork(t *testing.T) {
	r := plainRig(t)
	out, b := r.make(r.pool, mib, r.b), r.growable(r.pool, 64*mib, gib, r.a)
	require.NoError(t, b.Fill(3, r.a))
	r.sync()
	release, end := r.hold(r.b), part(b, 63*mib, 64*mib)
	require.NoError(t, mr.Copy(out, end, r.b))
	r.resize(b, mib, r.a)

	require.ErrorIs(t, end.Fill(0, r.a), mr.ErrClosed)
	assert.Zero(t, end.Ptr())
	r.requireWaits(func(ctx context.Context) error { return r.pool.Trim(ctx, 0) })
	assert.Greater(t, r.gpu.Used(0), 64*mib)
	r.requireWaits(func(ctx context.Context) error { return b.Resize(ctx, 64*mib, nil) })

	// Growing back on another stream must not overtake the copy.
	r.resize(b, 64*mib, r.a)
	require.NoError(t, end.Fill(9, r.a))
	r.resize(b, mib, r.a)
	release()
	r.requireFilled(out, 0, mib, 3)
	r.trim()
	assert.Equal(t, 4*mib, r.gpu.Used(0))
}

func TestGraphsStayValidAsTheBufferGrowsAndShrinks(t *testing.T) {
	r := plainRig(t)
	b, out := r.growable(r.pool, 16*mib, gib, r.a), r.make(r.pool, mib, r.a)
	require.NoError(t, b.Fill(4, r.a))
	g := r.capture(r.a, func() error { return mr.Copy(out, part(b, 15*mib, 16*mib), r.a) })
	launch := func() {
		require.NoError(t, errors.Join(out.Fill(0, r.a), g.Launch(r.a)))
		r.requireFilled(out, 0, mib, 4)
	}
	r.resize(b, gib, r.a)
	launch()

	r.resize(b, mib, r.a)
	r.trim()
	assert.Equal(t, 18*mib, r.gpu.Used(0), "the graph holds what it has captured, and no more")
	assert.Equal(t, 15*mib, r.pool.Stats().Pending)
	launch()

	require.NoError(t, g.Close())
	r.trim()
	assert.Equal(t, 4*mib, r.gpu.Used(0))
}

func TestAGrowableBufferCannotChangeInACapture(t *testing.T) {
	r := plainRig(t)
	b := r.growable(r.pool, mib, gib, r.a)
	r.capture(r.a, func() error {
		require.ErrorIs(t, b.Resize(t.Context(), 2*mib, r.a), mr.ErrCapturing)
		require.ErrorIs(t, b.Resize(t.Context(), 0, r.a), mr.ErrCapturing)
		return nil
	})
}

func TestAnExportHoldsWhatAGrowableBlockLoses(t *testing.T) {
	r := plainRig(t)
	b := r.growable(r.pool, 8*mib, gib, r.a)
	pages, end, err := mr.Export(r.pool, b.Ptr())
	require.NoError(t, err)
	assert.Len(t, pages, 4)
	r.resize(b, 0, r.a)
	r.trim()
	assert.Equal(t, 8*mib, r.gpu.Used(0))
	require.NoError(t, end())
	r.trim()
	assert.Zero(t, r.gpu.Used(0))
}

func TestGrowableAndOrdinaryBlocksTakeEachOthersMemory(t *testing.T) {
	for name, opts := range map[string]pool.Options{"at the cap": {MaxSize: gib + 16*mib}, "with room": {}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, sim.Config{}, opts)
			first, second := r.growable(r.pool, 0, gib, r.a), r.growable(r.pool, 0, gib, r.b)
			require.NoError(t, r.filled(r.pool, gib, 1).Free())
			r.sync()
			for _, b := range []*buffer{first, second, first} {
				for size := 8 * mib; size <= gib; size += 8 * mib {
					r.resize(b, size, r.a)
				}
				require.NoError(t, b.Fill(2, r.a))
				r.resize(b, 0, r.a)
				r.sync()
			}
			r.filled(r.pool, gib, 3)
			assert.LessOrEqual(t, r.gpu.Peak(0), gib*5/4)
		})
	}
}

func TestGrowthAtTheCapWaitsForQueuedWork(t *testing.T) {
	r := newRig(t, sim.Config{}, pool.Options{MaxSize: 64 * mib})
	for _, old := range []func() *buffer{
		func() *buffer { return r.make(r.pool, 60*mib, r.b) },
		func() *buffer { return r.growable(r.pool, 60*mib, 60*mib, r.b) },
	} {
		b, busy, release := r.growable(r.pool, 0, gib, r.a), old(), r.hold(r.b)
		require.NoError(t, errors.Join(busy.Fill(1, r.b), busy.Free()))
		r.requireWaits(func(ctx context.Context) error { return b.Resize(ctx, 64*mib, r.a) })
		release()
		r.resize(b, 64*mib, r.a)
		require.ErrorIs(t, b.Resize(t.Context(), 64*mib+1, r.a), mr.ErrOutOfMemory)
		require.NoError(t, b.Free())
	}
}

func TestAScopeEndsAResizedBlockAtItsNewSize(t *testing.T) {
	r := plainRig(t)
	scope, budget := adapt.NewScope(r.pool, r.a), must.Get(adapt.NewBudget(gib, adapt.BudgetOptions{}))
	top := adapt.Count(adapt.Charge(scope, budget))
	b := r.growable(top, 0, gib, r.a)
	r.resize(b, 3*mib, r.a)
	r.growable(top, 0, gib, r.a)
	l := mr.Layout{Size: kib}
	require.NoError(t, mr.Resize(top, must.Get(top.Allocate(l, r.a)), l, mib, r.a))

	left, err := scope.End()
	require.NoError(t, err)
	assert.Equal(t, adapt.Leftovers{Blocks: 3, Bytes: 4 * mib}, left)
	assert.Zero(t, budget.Stats().Used)
	assert.Zero(t, top.Stats().Live.Current)
	require.ErrorIs(t, b.Resize(t.Context(), 4*mib, r.a), mr.ErrClosed)
}

func TestAScopeThatEndsDuringAGrowthLeavesNothing(t *testing.T) {
	r := plainRig(t)
	var scope *adapt.Scope[device.Ptr]
	scope = adapt.NewScope(adapt.Inject(r.pool, adapt.Faults{Allocate: func(call int, _ mr.Layout) (err error) {
		if call == 2 {
			_, err = scope.End()
		}
		return err
	}}), r.a)
	b := r.growable(scope, kib, gib, r.a)
	require.ErrorIs(t, b.Resize(t.Context(), 8*mib, r.a), mr.ErrClosed)
	assert.Zero(t, r.pool.Stats().Blocks.Current)
}

func TestGuardFindsAnOverrunWhenTheBlockIsResized(t *testing.T) {
	r := plainRig(t)
	b := r.growable(adapt.Guard(r.pool), kib, mib, r.a)
	for _, size := range []int{2 * kib, 100, 300} {
		require.NoError(t, must.Get(mr.ViewOf[byte](r.dev, b.Ptr()+device.Ptr(b.Len()), 1)).Fill(1, r.a))
		require.ErrorIs(t, b.Resize(t.Context(), size, r.a), adapt.ErrOverrun)
		r.resize(b, size, r.a)
	}
}

func TestALogOfResizingsReplays(t *testing.T) {
	r := plainRig(t)
	var text bytes.Buffer
	log := adapt.NewCSV(&text)
	b := r.growable(adapt.Observe(r.pool, log), 0, gib, r.a)
	for _, size := range []int{mib, 5 * mib, 0, 2 * mib} {
		r.resize(b, size, r.a)
	}
	require.NoError(t, errors.Join(b.Free(), log.Flush()))
	var rows []string
	for _, row := range must.Get(csv.NewReader(&text).ReadAll())[1:] {
		rows = append(rows, row[2]+" "+row[4])
	}
	assert.Equal(t, []string{
		"allocate 1048576", "free 1048576", "allocate 5242880", "free 5242880", "allocate 2097152", "free 2097152",
	}, rows)
}

func TestAPeerReachesWhatABlockGains(t *testing.T) {
	r := newRig(t, sim.Config{Devices: 2}, pool.Options{})
	early, late := r.growable(r.pool, 2*mib, 2*mib, r.a), r.growable(r.pool, 2*mib, 8*mib, r.a)
	require.NoError(t, mr.GrantPeer(r.pool, r.devs[1]))
	r.resize(late, 8*mib, r.a)
	peer := mrtest.Stream(t, r.devs[1])
	require.NoError(t, r.gpu.Launch(peer.Handle(), sim.Kernel{Writes: []sim.Range{
		{Addr: driver.Addr(early.Ptr()), Size: 2 * mib}, {Addr: driver.Addr(late.Ptr()), Size: 8 * mib},
	}}))
	require.NoError(t, peer.Synchronize(t.Context()))
}

func TestTrimWaitsForASmallShrinkOnAnotherStream(t *testing.T) {
	r := plainRig(t)
	b := r.growable(r.pool, 64*mib, gib, r.a)
	r.hold(r.b)
	r.resize(b, 64*mib-kib, r.b)
	require.NoError(t, b.Free())
	r.requireWaits(func(ctx context.Context) error { return r.pool.Trim(ctx, 0) })
}

func TestAGrowableWithNoRoomCannotGrow(t *testing.T) {
	r := plainRig(t)
	b := r.growable(r.pool, 0, 0, r.a)
	require.ErrorIs(t, b.Resize(t.Context(), kib, r.a), mr.ErrInvalidLayout)
}

func TestAFailedGrowthLeavesTheBufferUsable(t *testing.T) {
	r := plainRig(t)
	b := r.growable(adapt.Zero(r.pool), kib, gib, r.a)
	r.sync()
	mend := r.gpu.Inject(sim.Fault{Sticky: true})
	require.Error(t, b.Resize(t.Context(), 2*kib, r.a))
	mend()
	assert.NoError(t, b.Resize(t.Context(), 3*kib, r.a))
	assert.NoError(t, b.Free())
	r.sync()
}

func TestWatchAcceptsRegrowthOnAnotherStream(t *testing.T) {
	r := plainRig(t)
	b := r.growable(mrtest.Watch(r.pool), mib, gib, r.a)
	r.hold(r.a)
	require.NoError(t, b.Fill(1, r.a))
	r.resize(b, kib, r.b)
	r.resize(b, mib, r.b)
	require.NoError(t, part(b, kib, mib).Fill(2, r.b))
}

func TestCachesForRequestsDoNotAllGrowToTheLargest(t *testing.T) {
	r := plainRig(t)
	caches := make([]*buffer, 16)
	for i := range caches { // one long request at a time, whose successor is short
		require.NoError(t, r.growable(r.pool, 256*mib, gib, r.a).Free())
		caches[i] = r.growable(r.pool, mib, gib, r.a)
		r.sync()
	}
	stats := r.pool.Stats()
	assert.LessOrEqual(t, stats.Reserved.Peak/mib, 2*stats.Live.Peak/mib)
}

func TestResizingHeedsItsContextOverAGuard(t *testing.T) {
	r := plainRig(t)
	ordered := adapt.StreamOrdered(adapt.Guard(r.pool))
	r.atEnd(ordered.Close)
	b := r.growable(ordered, kib, gib, r.a)
	r.hold(r.a)
	r.requireWaits(func(ctx context.Context) error { return b.Resize(ctx, 2*kib, r.a) })
}
