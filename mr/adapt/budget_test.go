package adapt_test

import (
	"context"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func causeOf(t *testing.T, err error) *adapt.BudgetError {
	t.Helper()
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	var cause *adapt.BudgetError
	require.ErrorAs(t, err, &cause)
	return cause
}

func TestLimitCountsARequestThatIsStillUpstream(t *testing.T) {
	var calls atomic.Int64
	entered, unblock := make(chan struct{}), make(chan struct{})
	r := adapt.Limit(mr.FromFuncs(mr.Funcs[device.Ptr]{
		Alloc: func(int) (device.Ptr, error) {
			n := calls.Add(1)
			if n == 2 {
				close(entered)
				<-unblock
			}
			return device.Ptr(n * oneMiB), nil
		},
		Free: func(device.Ptr) error { return nil },
	}), 2*oneMiB)
	take(t, r, oneMiB, nil)
	var wg sync.WaitGroup
	wg.Go(func() { give(t, r, take(t, r, oneMiB, nil), oneMiB, nil) })
	<-entered
	assert.Equal(t, "limit", refusalOf(t, r, oneMiB, nil).Layer)
	assert.EqualValues(t, 2, calls.Load())
	close(unblock)
	wg.Wait()

	wg.Go(func() {
		for range 10_000 {
			_, err := r.Allocate(bytesOf(1<<30), nil)
			assert.ErrorIs(t, err, mr.ErrOutOfMemory)
		}
	})
	for range 10_000 {
		give(t, r, take(t, r, oneMiB, nil), oneMiB, nil)
	}
	wg.Wait()
}

func TestLimitRoundsSizesUp(t *testing.T) {
	r := adapt.Limit(unbacked{}, 512)
	take(t, r, 1, nil)
	take(t, r, 256, nil)
	assert.EqualError(t, refusalOf(t, r, 1, nil),
		"out of memory: limit refused 1 B with 0 B of 512 B free; 512 B live, 0 B pending; "+
			"something must be freed first: over budget")
}

func TestLimitOverAWarmPoolCallsNoDriverAndAllocatesNothing(t *testing.T) {
	gpu := testgpu.Polled(t, sim.Config{})
	s, below := gpu.Stream(0), poolOver(t, device.New(gpu.Device(0)), pool.Options{})
	tenant := budgetOf(t, oneMiB, adapt.BudgetOptions{Parent: budgetOf(t, oneMiB, adapt.BudgetOptions{}), Uncleared: true})
	r := adapt.Limit(adapt.Charge(adapt.MultiStream(below), tenant), oneMiB)
	round := func() {
		p, _ := r.Allocate(bytesOf(oneKiB), s)
		_ = r.Deallocate(p, bytesOf(oneKiB), s)
	}
	round()
	calls := gpu.Calls()
	assert.Zero(t, testing.AllocsPerRun(100, round))
	assert.Equal(t, calls, gpu.Calls())
	assert.Equal(t, 102, below.Stats().Blocks.Removed)
}

func TestBudgetLosesNothingWhenTheUpstreamFails(t *testing.T) {
	k := newKit(t, sim.Config{Capacity: 4 * oneMiB})
	b := budgetOf(t, 8*oneMiB, adapt.BudgetOptions{})
	r := adapt.Charge(k.pool, b)
	var cause *adapt.BudgetError
	assert.NotErrorAs(t, refusalOf(t, r, 8*oneMiB, k.a), &cause, "the device is full, not the budget")

	panics := adapt.Inject(k.pool, adapt.Faults{Allocate: func(int, mr.Layout) error { panic("on purpose") }})
	assert.Panics(t, func() { _, _ = adapt.Charge(panics, b).Allocate(bytesOf(oneMiB), k.a) })
	assert.Equal(t, adapt.BudgetStats{Limit: 8 * oneMiB}, b.Stats())

	p := take(t, r, oneMiB, k.a)
	assert.ErrorIs(t, r.Deallocate(p, bytesOf(oneKiB), k.a), mr.ErrInvalidLayout)
	assert.Equal(t, oneMiB, b.Stats().Used)
	give(t, r, p, oneMiB, k.a)
	stray := take(t, k.pool, oneMiB, k.a)
	assert.ErrorIs(t, r.Deallocate(stray, bytesOf(oneMiB), k.a), mr.ErrInvalidPointer)
	give(t, k.pool, stray, oneMiB, k.a)
	assert.Equal(t, adapt.BudgetStats{Limit: 8 * oneMiB, Peak: oneMiB}, b.Stats(), "a stray free earns no credit")
}

func TestBudgetSpansResourcesAndDevices(t *testing.T) {
	devs, _ := mrtest.Devices(t, sim.Config{Devices: 2})
	b := budgetOf(t, 2*oneMiB, adapt.BudgetOptions{})
	first, second := adapt.Charge(device.New(devs[0]), b), adapt.Charge(device.New(devs[1]), b)
	host := adapt.Charge(pinned.New(devs[0]), b)
	x, y := take(t, first, oneMiB, nil), take(t, host, oneMiB, nil)
	_ = refusalOf(t, second, oneMiB, nil)
	give(t, host, y, oneMiB, nil)
	give(t, second, take(t, second, oneMiB, nil), oneMiB, nil)
	give(t, first, x, oneMiB, nil)
}

func TestRefusalNamesTheBudgetThatIsShort(t *testing.T) {
	server := budgetOf(t, 3*oneMiB, adapt.BudgetOptions{Name: "server"})
	ann := budgetOf(t, 2*oneMiB, adapt.BudgetOptions{Name: "a\nb", Parent: server})
	bob := budgetOf(t, 2*oneMiB, adapt.BudgetOptions{Name: "bob", Parent: server})
	forAnn, forBob := adapt.Charge(clearable(), ann), adapt.Charge(clearable(), bob)
	p := take(t, forAnn, 2*oneMiB, nil)

	refusal := refusalOf(t, forAnn, oneMiB, nil)
	assert.Equal(t, `budget "a\nb"`, refusal.Layer)
	assert.Equal(t, &adapt.BudgetError{Budget: ann}, causeOf(t, refusal))
	assert.Same(t, server, causeOf(t, refusalOf(t, forBob, 2*oneMiB, nil)).Budget)
	refusal = refusalOf(t, forBob, 3*oneMiB, nil)
	assert.Equal(t, &adapt.BudgetError{Budget: bob, TooLarge: true}, causeOf(t, refusal))
	assert.ErrorContains(t, refusal, "even if everything were freed")

	give(t, forAnn, p, 2*oneMiB, nil)
	take(t, forBob, oneMiB, nil)
	assert.Equal(t, adapt.BudgetStats{
		Limit: 3 * oneMiB, Used: oneMiB, Live: oneMiB, Peak: 2 * oneMiB, Refused: 6 * oneMiB, Refusals: 3,
	}, server.Stats())
	assert.Equal(t, adapt.BudgetStats{Limit: 2 * oneMiB, Peak: 2 * oneMiB, Refused: oneMiB, Refusals: 1}, ann.Stats())
	assert.Equal(t, "bob", bob.Name())
}

func TestLoweringALimitTakesNothing(t *testing.T) {
	b := budgetOf(t, 4*oneMiB, adapt.BudgetOptions{})
	r := adapt.Charge(clearable(), b)
	p := take(t, r, 2*oneMiB, nil)
	reserved, err := b.Reserve(t.Context(), oneMiB)
	require.NoError(t, err)
	require.NoError(t, b.SetLimit(oneMiB))
	assert.Zero(t, refusalOf(t, r, 1, nil).Free)
	inside := adapt.Charge(clearable(), reserved)
	give(t, inside, take(t, inside, oneMiB, nil), oneMiB, nil)
	assert.Equal(t, "reservation", refusalOf(t, inside, 2*oneMiB, nil).Layer)
	require.NoError(t, reserved.Close())
	give(t, r, p, 2*oneMiB, nil)
	take(t, r, oneMiB, nil)
}

func TestFloorIsGuaranteedAndTheRestIsBorrowed(t *testing.T) {
	server := budgetOf(t, 4*oneMiB, adapt.BudgetOptions{})
	quiet := budgetOf(t, 4*oneMiB, adapt.BudgetOptions{Parent: server, Floor: oneMiB})
	greedy := budgetOf(t, 4*oneMiB, adapt.BudgetOptions{Parent: server})
	forQuiet, forGreedy := adapt.Charge(clearable(), quiet), adapt.Charge(clearable(), greedy)

	_, err := greedy.Reserve(t.Context(), 4*oneMiB)
	assert.Equal(t, &adapt.BudgetError{Budget: server, TooLarge: true}, causeOf(t, err), "the floor never comes free")
	p := take(t, forGreedy, 3*oneMiB, nil)
	_ = refusalOf(t, forGreedy, 1, nil)
	inFloor := take(t, forQuiet, oneMiB, nil)
	_ = refusalOf(t, forQuiet, 1, nil)
	_, err = adapt.NewBudget(oneMiB, adapt.BudgetOptions{Parent: server, Floor: oneMiB})
	assert.Same(t, server, causeOf(t, err).Budget)

	give(t, forGreedy, p, 3*oneMiB, nil)
	p = take(t, forQuiet, 3*oneMiB, nil)
	give(t, forQuiet, p, 3*oneMiB, nil)
	give(t, forQuiet, inFloor, oneMiB, nil)
	assert.Equal(t, oneMiB, server.Stats().Used)

	require.NoError(t, quiet.SetFloor(2*oneMiB))
	assert.Equal(t, 2*oneMiB, server.Stats().Used)
	require.NoError(t, quiet.Close())
	_, err = greedy.Reserve(t.Context(), 4*oneMiB)
	assert.NoError(t, err)
}

func TestClosedBudgetReportsLiveBlocksAndStillTakesTheirFrees(t *testing.T) {
	server := budgetOf(t, 4*oneMiB, adapt.BudgetOptions{})
	tenant := budgetOf(t, 4*oneMiB, adapt.BudgetOptions{Name: "ann", Parent: server})
	request, err := tenant.Reserve(t.Context(), 2*oneMiB)
	require.NoError(t, err)
	r := adapt.Charge(clearable(), request)
	p := take(t, r, oneMiB, nil)
	assert.EqualError(t, request.Close(), `the reservation of "ann" was closed with 1 MiB still live`)
	assert.NoError(t, request.Close())
	assert.Equal(t, oneMiB, server.Stats().Used)
	_, err = r.Allocate(bytesOf(1), nil)
	assert.ErrorIs(t, err, mr.ErrClosed)
	give(t, r, p, oneMiB, nil)
	assert.Zero(t, server.Stats().Used)

	require.NoError(t, server.Close())
	_, err = tenant.Reserve(t.Context(), 1)
	assert.ErrorIs(t, err, mr.ErrClosed)
	_, err = adapt.NewBudget(1, adapt.BudgetOptions{Parent: tenant})
	assert.ErrorIs(t, err, mr.ErrClosed)
}

func TestBudgetRefusesBadArguments(t *testing.T) {
	b := budgetOf(t, math.MaxInt, adapt.BudgetOptions{})
	second := func(_ *adapt.Budget, err error) error { return err }
	for _, err := range []error{
		second(adapt.NewBudget(-1, adapt.BudgetOptions{})),
		second(adapt.NewBudget(1, adapt.BudgetOptions{Floor: 2})),
		second(b.Reserve(t.Context(), 1, -1)),
		second(b.Reserve(t.Context(), 1<<62, 1<<62)),
		b.SetLimit(-1),
		b.SetFloor(-1),
	} {
		assert.ErrorIs(t, err, mr.ErrInvalidLayout)
	}

	r := adapt.Charge(unbacked{}, b)
	take(t, r, 1<<62, nil)
	for range 3 {
		_ = refusalOf(t, r, 1<<62, nil)
	}
	assert.Equal(t, math.MaxInt, b.Stats().Refused)
}

// Random requests of three tenants, some cancelled, must keep every limit and leave only the floors behind.
func TestBudgetsHoldUnderConcurrentRequests(t *testing.T) {
	k := newKit(t, sim.Config{})
	server := budgetOf(t, 16*oneKiB, adapt.BudgetOptions{})
	var tenants []*adapt.Budget
	for i := range 3 {
		opts := adapt.BudgetOptions{Parent: server, Floor: i * 2 * oneKiB, CountPending: i == 1}
		tenants = append(tenants, budgetOf(t, 8*oneKiB, opts))
	}
	var wg sync.WaitGroup
	for seed := range 12 {
		wg.Go(func() {
			random, tenant := rand.New(rand.NewPCG(uint64(seed), 0)), tenants[seed%3]
			for range 100 {
				ctx, cancel := context.WithCancel(t.Context())
				if random.IntN(5) == 0 {
					go cancel()
				}
				sizes := []int{1 + random.IntN(4*oneKiB), 1 + random.IntN(4*oneKiB)}
				request, err := tenant.Reserve(ctx, sizes...)
				cancel()
				if err != nil {
					assert.ErrorIs(t, err, context.Canceled)
					continue
				}
				scope := adapt.NewScope(adapt.Charge(k.pool, request), k.a)
				for _, size := range sizes {
					_, err := scope.Allocate(bytesOf(size), k.a)
					assert.NoError(t, err)
				}
				assert.LessOrEqual(t, tenant.Stats().Used, 8*oneKiB)
				assert.LessOrEqual(t, server.Stats().Used, 16*oneKiB)
				_, err = scope.End()
				assert.NoError(t, err)
				assert.NoError(t, request.Close())
			}
		})
	}
	wg.Wait()
	k.sync(k.a)
	stats := server.Stats()
	assert.Equal(t, []int{6 * oneKiB, 0, 0, 0}, []int{stats.Used, stats.Live, stats.Pending, stats.Waiting})
	assert.LessOrEqual(t, k.pool.Stats().Allocated.Peak, 16*oneKiB)
}
