package adapt_test

import (
	"log/slog"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

type recipe[P mr.Pointer] struct {
	name   string
	traits mrtest.Trait
	build  func(t testing.TB, r mr.MemoryResource[P]) mr.MemoryResource[P]
}

// foreignPtr stands for another library's pointer type.
type foreignPtr[P mr.Pointer] uintptr

func (foreignPtr[P]) Kind() mr.Kind { return P(0).Kind() }

// recipes lists the adaptors that shape memory, from the bottom of a stack to its top, and then that stack.
func recipes[P mr.Pointer]() []recipe[P] {
	type R = mr.MemoryResource[P]
	closed := func(t testing.TB, o *adapt.Ordered[P]) R {
		t.Cleanup(func() { assert.NoError(t, o.Close()) })
		return o
	}
	all := []recipe[P]{
		{"Cast", 0, func(_ testing.TB, r R) R { return adapt.Cast[P](adapt.Cast[foreignPtr[P]](r)) }},
		{"Align", 0, func(_ testing.TB, r R) R { return adapt.Align(r, 4*oneKiB, 512) }},
		{"StreamOrdered", mrtest.TracksUses, func(t testing.TB, r R) R { return closed(t, adapt.StreamOrdered(r)) }},
		{"Guard", 0, func(_ testing.TB, r R) R { return adapt.Guard(r) }},
		{"Zero", 0, func(_ testing.TB, r R) R { return adapt.Zero(r) }},
		{"MultiStream", mrtest.TracksUses, func(t testing.TB, r R) R { return closed(t, adapt.MultiStream(r)) }},
		{"Limit", 0, func(_ testing.TB, r R) R { return adapt.Limit(r, 64*oneMiB) }},
		{"Charge", 0, func(t testing.TB, r R) R {
			root := budgetOf(t, 128*oneMiB, adapt.BudgetOptions{CountPending: true})
			return adapt.Charge(r, budgetOf(t, 64*oneMiB, adapt.BudgetOptions{Parent: root, Floor: oneMiB}))
		}},
		{"Scope", 0, func(_ testing.TB, r R) R { return adapt.NewScope(r, nil) }},
	}
	return append(all, recipe[P]{"stacked", mrtest.TracksUses, func(t testing.TB, r R) R {
		for _, layer := range all {
			r = layer.build(t, r)
		}
		return r
	}})
}

func TestShapingAdaptorsKeepTheContract(t *testing.T) {
	for _, recipe := range recipes[device.Ptr]() {
		checkEverywhere(t, "alone", device.New, recipe)
	}
	all, allPinned := recipes[device.Ptr](), recipes[pinned.Ptr]()
	checkEverywhere(t, "over a pinned pool", pinned.New, allPinned[len(allPinned)-1].overAPool())
	checkEverywhere(t, "over a pool", device.New, all[len(all)-1].overAPool())
	spill := func(t testing.TB, r onDevice) onDevice {
		second := poolOver(t, managed.New(mr.DeviceOf(r)), pool.Options{})
		return adapt.Spill(adapt.Limit(poolOver(t, r, pool.Options{}), 128*oneKiB), second)
	}
	checkEverywhere(t, "over two pools", device.New, recipe[device.Ptr]{"Spill", 0, spill})
}

func (r recipe[P]) overAPool() recipe[P] {
	return recipe[P]{r.name, r.traits, func(t testing.TB, base mr.MemoryResource[P]) mr.MemoryResource[P] {
		return r.build(t, poolOver(t, base, pool.Options{}))
	}}
}

func checkEverywhere[P mr.Pointer](t *testing.T, how string, base func(*mr.Device) mr.MemoryResource[P], r recipe[P]) {
	t.Run(r.name+" "+how, func(t *testing.T) {
		t.Parallel()
		testgpu.Each(t, func(t *testing.T, g testgpu.GPU) {
			opts := g.CheckOptions()
			opts.Traits = r.traits
			mrtest.Check(t, base, r.build, opts)
		})
	})
}

func TestNoLayerSwapsInTheDefaultAlignment(t *testing.T) {
	all := append(recipes[device.Ptr](),
		recipe[device.Ptr]{name: "Fallback", build: func(_ testing.TB, r onDevice) onDevice {
			return adapt.Fallback(adapt.Limit(r, 256), r)
		}},
		recipe[device.Ptr]{name: "Retry", build: func(_ testing.TB, r onDevice) onDevice {
			return adapt.Retry(r, 1, func(*mr.OutOfMemoryError) bool { return false })
		}},
		recipe[device.Ptr]{name: "Spill to steered memory", build: func(t testing.TB, r onDevice) onDevice {
			second := poolOver(t, managed.New(mr.DeviceOf(r)), pool.Options{})
			advised := adapt.Advise(second, managed.ReadMostly, managed.OnDevice)
			return adapt.Spill(adapt.Limit(r, 256), adapt.Prefetch(advised, managed.OnDevice))
		}},
		recipe[device.Ptr]{name: "watchers", build: func(_ testing.TB, r onDevice) onDevice {
			r = adapt.Observe(adapt.Count(adapt.Inject(r, adapt.Faults{})), &adapt.Tracker{})
			return adapt.Log(r, slog.New(slog.DiscardHandler))
		}})
	for _, recipe := range all {
		t.Run(recipe.name, func(t *testing.T) {
			k := newKit(t, sim.Config{})
			r := recipe.build(t, k.pool)
			first := take(t, r, 256, k.a)
			for _, align := range []int{1, 64, 4 * oneKiB, 2 * oneMiB} {
				l := mr.Layout{Size: 1000, Align: align}
				p, err := r.Allocate(l, k.a)
				require.NoError(t, err)
				assert.Zero(t, int(p)%align)
				block, _ := mr.Lookup(r, p+999)
				assert.Equal(t, mr.Block[device.Ptr]{Ptr: p, Layout: l}, block)
				require.NoError(t, r.Deallocate(p, l, k.a))
			}
			for _, align := range []int{3, -8} {
				_, err := r.Allocate(mr.Layout{Size: 1000, Align: align}, k.a)
				assert.ErrorIs(t, err, mr.ErrInvalidLayout)
			}
			require.NoError(t, mr.Free(r, first, k.a))
		})
	}
}

// passEmptyBlocks has eight goroutines allocate and free size 0, which must leave no trace.
func passEmptyBlocks[P mr.Pointer](k kit, r mr.MemoryResource[P]) {
	t := k.t
	t.Helper()
	before, _ := mr.StatsOf(r)
	calls := k.gpu.Calls()
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			var kept [100]P
			for i := range kept {
				var err error
				kept[i], err = r.Allocate(mr.Layout{}, k.a)
				assert.NoError(t, err)
			}
			assert.Zero(t, kept)
			for _, p := range kept {
				assert.NoError(t, r.Deallocate(p, mr.Layout{}, k.a))
			}
		})
	}
	wg.Wait()
	assert.Equal(t, calls, k.gpu.Calls())
	after, _ := mr.StatsOf(r)
	assert.Equal(t, before, after)
}

func TestEmptyBlocksPassAFullLimitUnseen(t *testing.T) {
	k := newKit(t, sim.Config{})
	var tracker adapt.Tracker
	r := adapt.Limit(adapt.Observe(k.pool, &tracker), oneMiB)
	full := take(t, r, oneMiB, k.a)
	passEmptyBlocks(k, r)
	_ = refusalOf(t, r, 1, k.a)
	give(t, r, full, oneMiB, k.a)
	assert.NoError(t, tracker.Leaks())
}

func TestEmptyBlocksPassEveryBaseResourceUnseen(t *testing.T) {
	k := newKit(t, sim.Config{})
	async, err := device.NewAsync(k.dev, device.AsyncOptions{})
	require.NoError(t, err)
	passEmptyBlocks(k, async)
	assert.NoError(t, async.Close())
	passEmptyBlocks(k, device.New(k.dev))
	passEmptyBlocks(k, managed.New(k.dev))
	passEmptyBlocks(k, managed.NewHostAttached(k.dev))
	passEmptyBlocks(k, pinned.New(k.dev))
	passEmptyBlocks(k, pinned.NewWriteCombined(k.dev))
	passEmptyBlocks(k, host.New())
}

func TestHostOrderWaitsThroughALoggerAndALimit(t *testing.T) {
	k := newKit(t, sim.Config{})
	require.NoError(t, k.pool.SetMaxSize(4*oneMiB))
	r := adapt.Log(adapt.Limit(k.pool, 4*oneMiB), slog.New(slog.DiscardHandler))
	x := take(t, r, 4*oneMiB, k.a)
	release := k.hold(k.a)
	k.fill(x, 4*oneMiB, 0xAA, k.a)
	filled, err := k.a.Fence()
	require.NoError(t, err)
	give(t, r, x, 4*oneMiB, k.a)

	refusal := refusalOf(t, r, 4*oneMiB, nil)
	assert.ErrorContains(t, refusal, "waiting would help")
	failures := k.pool.Stats().Failures
	go func() {
		yieldUntil(func() bool { return k.pool.Stats().Failures > failures })
		release()
	}()
	y, err := mr.AllocateContext(t.Context(), r, bytesOf(4*oneMiB), nil)
	require.NoError(t, err)
	done, err := filled.Done()
	require.NoError(t, err)
	assert.True(t, done)
	k.fill(y, 4*oneMiB, 0xBB, k.b)
	give(t, r, y, 4*oneMiB, k.b)
}

func TestNilArgumentsOfShapingAdaptorsAreErrors(t *testing.T) {
	var none onDevice
	for name, r := range map[string]onDevice{
		"Limit":             adapt.Limit(none, oneMiB),
		"negative Limit":    adapt.Limit(unbacked{}, -1),
		"Charge nil budget": adapt.Charge(unbacked{}, nil),
		"NewScope":          adapt.NewScope(none, nil),
		"StreamOrdered":     adapt.StreamOrdered(none),
		"Align":             adapt.Align(none, 512, 0),
		"Align to 3":        adapt.Align(unbacked{}, 3, 0),
		"Fallback":          adapt.Fallback(unbacked{}, none),
		"Spill":             adapt.Spill(unbacked{}, nil),
		"Cast":              adapt.Cast[device.Ptr](none),
		"Zero":              adapt.Zero(none),
		"Guard":             adapt.Guard(none),
	} {
		t.Run(name, func(t *testing.T) {
			_, err := r.Allocate(bytesOf(256), nil)
			assert.Error(t, err)
			assert.Error(t, r.Deallocate(256, bytesOf(256), nil))
			assert.Nil(t, mr.DeviceOf(r))
			assert.Error(t, mr.Free(r, 256, nil))
			stats, _ := mr.StatsOf(r)
			assert.Zero(t, stats)
		})
	}
}
