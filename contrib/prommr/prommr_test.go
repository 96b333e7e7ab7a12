package prommr_test

import (
	"context"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/prommr"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// scrape returns the value of each metric that has the given label value, by its name after the prefix.
func scrape(t *testing.T, g prometheus.Gatherer, prefix, label string) map[string]int {
	assert.Empty(t, must.Get(testutil.GatherAndLint(g)))
	values := map[string]int{}
	for _, family := range must.Get(g.Gather()) {
		for _, m := range family.GetMetric() {
			if name, ok := strings.CutPrefix(family.GetName(), prefix); ok && m.GetLabel()[0].GetValue() == label {
				values[name] = int(m.GetGauge().GetValue() + m.GetCounter().GetValue())
			}
		}
	}
	return values
}

// fixed is a resource whose figures all differ, so that none can stand in for another.
type fixed struct{ mr.MemoryResource[host.Ptr] }

func (fixed) Stats() mr.Stats {
	return mr.Stats{
		Blocks: mr.Gauge{Current: 1, Added: 2}, Live: mr.Gauge{Current: 3, Peak: 4}, Allocated: mr.Gauge{Current: 5},
		Reserved: mr.Gauge{Current: 6, Peak: 7}, Pending: 8, Cached: 9, Fragmented: 10, LargestFree: 11,
		Failures: 12, Retries: 13, StreamWaits: 14, HostWaits: 15, Asleep: 16,
	}
}

func TestEachPoolFigureIsFoundThroughAdaptors(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(prommr.NewPoolCollector("p", adapt.Zero[host.Ptr](fixed{host.New()})))
	assert.Equal(t, map[string]int{
		"live_blocks": 1, "allocations_total": 2, "live_bytes": 3, "live_peak_bytes": 4, "allocated_bytes": 5,
		"reserved_bytes": 6, "reserved_peak_bytes": 7, "pending_bytes": 8, "cached_bytes": 9, "fragmented_bytes": 10,
		"largest_free_bytes": 11, "refusals_total": 12, "retries_total": 13, "stream_waits_total": 14,
		"host_waits_total": 15, "asleep_bytes": 16,
	}, scrape(t, registry, "gpumr_pool_", "p"))
}

func TestEachTenantHasItsOwnFigures(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	p := must.Get(pool.New(pinned.New(dev), pool.Options{}))
	defer p.Close()
	busy := must.Get(adapt.NewBudget(8192, adapt.BudgetOptions{CountPending: true}))
	idle := must.Get(adapt.NewBudget(512, adapt.BudgetOptions{Floor: 256}))
	const odd = "a \"b\"\n\\" // a name stays text
	registry, leaving := prometheus.NewPedanticRegistry(), prommr.NewBudgetCollector("idle", idle)
	registry.MustRegister(prommr.NewPoolCollector("pinned", p), prommr.NewBudgetCollector(odd, busy), leaving)

	r := adapt.Charge(p, busy)
	live, freed := must.Get(mr.Make[byte](r, 1024, s)), must.Get(mr.Make[byte](r, 2048, s))
	defer live.Free()
	defer gpu.Hold(s.Handle())()
	require.NoError(t, freed.Free())
	_, err := r.Allocate(mr.Layout{Size: 16384}, s)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)

	assert.Equal(t, map[string]int{
		"limit_bytes": 8192, "floor_bytes": 0, "used_bytes": 3072, "live_bytes": 1024, "live_peak_bytes": 3072,
		"pending_bytes": 2048, "waiters": 0, "refused_bytes_total": 16384, "refusals_total": 1,
	}, scrape(t, registry, "gpumr_budget_", odd))
	assert.Subset(t, scrape(t, registry, "gpumr_pool_", "pinned"), map[string]int{"pending_bytes": 2048})
	assert.Subset(t, scrape(t, registry, "gpumr_budget_", "idle"), map[string]int{"floor_bytes": 256, "live_bytes": 0})
	assert.True(t, registry.Unregister(leaving))
	assert.Empty(t, scrape(t, registry, "gpumr_budget_", "idle"))
}

func TestAModelHasItsOwnFigures(t *testing.T) {
	devs, _ := mrtest.Devices(t, sim.Config{Capacity: 4 << 20})
	manager := must.Get(models.New(devs[0]))
	defer manager.Close()
	p := must.Get(pool.NewPaged(devs[0], pool.Options{}))
	defer p.Close()
	defer must.Get(mr.Make[byte](p, 4<<20, nil)).Free()
	nothing := func(context.Context) error { return nil }
	m := must.Get(manager.Add("chat", p, models.Options{Load: nothing, Reload: nothing}))
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(prommr.NewModelCollector(m))

	other := must.Get(pool.NewPaged(devs[0], pool.Options{}))
	defer other.Close()
	require.NoError(t, m.Do(t.Context(), nothing))
	buf := must.Get(mr.Make[byte](other, 1, nil))
	assert.Subset(t, scrape(t, registry, "gpumr_model_", "chat"), map[string]int{"asleep": 1, "sleeps_total": 1})
	for range 4 {
		require.ErrorIs(t, m.Do(t.Context(), nothing), mr.ErrOutOfMemory)
	}
	require.NoError(t, buf.Free())
	for range 5 {
		defer must.Get(m.Hold(t.Context()))()
	}
	assert.Equal(t, map[string]int{
		"asleep": 0, "holds": 5, "waiters": 0, "grants_total": 6, "sleeps_total": 1, "wakes_total": 1, "loads_total": 2,
		"retries_total": 0, "failures_total": 4,
	}, scrape(t, registry, "gpumr_model_", "chat"))
}

func TestRegisterNamesABadArgument(t *testing.T) {
	type plain struct{ mr.MemoryResource[host.Ptr] }
	budget := must.Get(adapt.NewBudget(1, adapt.BudgetOptions{}))
	registry := prometheus.NewRegistry()
	registry.MustRegister(prommr.NewBudgetCollector("taken", budget))
	for cause, c := range map[string]prometheus.Collector{
		`"plain" keeps no statistics`: prommr.NewPoolCollector("plain", plain{host.New()}),
		`"none" keeps no statistics`:  prommr.NewPoolCollector[host.Ptr]("none", nil),
		"is nil":                      prommr.NewBudgetCollector("none", nil),
		"model is nil":                prommr.NewModelCollector(nil),
		"needs a name":                prommr.NewBudgetCollector("", budget),
		"not valid UTF-8":             prommr.NewBudgetCollector("\xff", budget),
		"duplicate":                   prommr.NewBudgetCollector("taken", budget),
	} {
		assert.ErrorContains(t, registry.Register(c), cause)
		assert.NotPanics(t, func() { c.Collect(make(chan prometheus.Metric, 100)) }, cause)
	}
}
