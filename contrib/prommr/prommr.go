// Package prommr exports the figures of pools, budgets and models to Prometheus.
//
// Each collector stands for one pool, budget or model, whose name is a label. Register one when a tenant arrives, and
// unregister it when the tenant leaves. Figures are read at the scrape, so allocating costs nothing more.
//
// A bad argument, or a name that is taken, is reported by the registry's Register.
package prommr

import (
	"errors"
	"fmt"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/models"
)

// NewPoolCollector returns the metrics gpumr_pool_*, labelled pool=name, of a pool or any other stack for which
// [mr.StatsOf] has an answer.
func NewPoolCollector[P mr.Pointer](name string, r mr.MemoryResource[P]) prometheus.Collector {
	if _, ok := mr.StatsOf(r); !ok {
		return invalid(fmt.Errorf("prommr: the resource %q keeps no statistics; adapt.Count adds them", name))
	}
	return newCollector("pool", name, func() mr.Stats {
		stats, _ := mr.StatsOf(r)
		return stats
	}, poolFigures)
}

// NewBudgetCollector returns the metrics gpumr_budget_*, labelled budget=name. They take in the budget's descendants.
func NewBudgetCollector(name string, b *adapt.Budget) prometheus.Collector {
	if b == nil {
		return invalid(fmt.Errorf("prommr: the budget %q is nil", name))
	}
	return newCollector("budget", name, b.Stats, budgetFigures)
}

// NewModelCollector returns the metrics gpumr_model_*, labelled with the model's name. Its pool has its bytes.
func NewModelCollector(m *models.Model) prometheus.Collector {
	if m == nil {
		return invalid(errors.New("prommr: the model is nil"))
	}
	return newCollector("model", m.Name(), m.Stats, modelFigures)
}

// A figure is the value of one metric. It is a counter if its name ends in _total, and else a gauge.
type figure struct {
	name  string
	value int
	help  string
}

func poolFigures(s mr.Stats) []figure {
	return []figure{
		{"live_blocks", s.Blocks.Current, "Blocks that callers hold."},
		{"live_bytes", s.Live.Current, "Bytes that callers hold, as requested."},
		{"live_peak_bytes", s.Live.Peak, "The most bytes that callers have held."},
		{"allocated_bytes", s.Allocated.Current, "Bytes that callers hold, after rounding."},
		{"reserved_bytes", s.Reserved.Current, "Bytes held from the upstream or the driver."},
		{"reserved_peak_bytes", s.Reserved.Peak, "The most bytes that have been reserved."},
		{"asleep_bytes", s.Asleep, "Allocated bytes that have no memory, since the pool is asleep."},
		{"pending_bytes", s.Pending, "Bytes freed behind unfinished work."},
		{"cached_bytes", s.Cached, "Bytes free for reuse."},
		{"fragmented_bytes", s.Fragmented, "Cached bytes that a trim cannot give back."},
		{"largest_free_bytes", s.LargestFree, "The size of the largest cached block."},
		{"allocations_total", s.Blocks.Added, "Blocks handed out."},
		{"refusals_total", s.Failures, "Requests refused for lack of memory."},
		{"retries_total", s.Retries, "Times that cached memory was given back to serve a request."},
		{"stream_waits_total", s.StreamWaits, "Times that a stream was made to wait for another's work."},
		{"host_waits_total", s.HostWaits, "Times that a caller waited for queued work."},
	}
}

func budgetFigures(s adapt.BudgetStats) []figure {
	return []figure{
		{"limit_bytes", s.Limit, "The budget's limit."},
		{"floor_bytes", s.Floor, "Bytes set aside for the budget in its parent."},
		{"used_bytes", s.Used, "Bytes that count against the limit: live, pending, or set aside and unused."},
		{"live_bytes", s.Live, "Bytes that callers hold."},
		{"live_peak_bytes", s.Peak, "The most bytes that callers have held."},
		{"pending_bytes", s.Pending, "Bytes freed behind unfinished work, if the budget counts them."},
		{"waiters", s.Waiting, "Callers waiting for room."},
		{"refused_bytes_total", s.Refused, "Bytes in requests that were refused, or gave up waiting."},
		{"refusals_total", s.Refusals, "Requests that were refused, or gave up waiting."},
	}
}

func modelFigures(s models.Stats) []figure {
	asleep := 0
	if s.Asleep {
		asleep = 1
	}
	return []figure{
		{"asleep", asleep, "1 if the model is asleep, and else 0."},
		{"holds", s.Holds, "Holds that have not been released."},
		{"waiters", s.Waiting, "Requests waiting for a hold."},
		{"grants_total", s.Granted, "Holds granted."},
		{"sleeps_total", s.Sleeps, "Times that the model went to sleep."},
		{"wakes_total", s.Wakes, "Times that the model woke."},
		{"loads_total", s.Loads, "Times that the model was loaded or reloaded."},
		{"retries_total", s.Retries, "Requests that found the device full, and queued to run without other models."},
		{"failures_total", s.Failures, "Sleeps, wakes and loads that failed."},
	}
}

type collector struct {
	descs []*prometheus.Desc
	read  func() []figure // in the order of descs, from one consistent copy
}

func newCollector[S any](label, name string, stats func() S, figures func(S) []figure) prometheus.Collector {
	if name == "" {
		return invalid(errors.New("prommr: the " + label + " needs a name"))
	}
	c := &collector{read: func() []figure { return figures(stats()) }}
	var none S
	for _, f := range figures(none) {
		metric := prometheus.BuildFQName("gpumr", label, f.name)
		c.descs = append(c.descs, prometheus.NewDesc(metric, f.help, nil, prometheus.Labels{label: name}))
	}
	return c
}

// invalid returns a collector that a registry refuses with err.
func invalid(err error) prometheus.Collector {
	return &collector{descs: []*prometheus.Desc{prometheus.NewInvalidDesc(err)}, read: func() []figure { return nil }}
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	for i, f := range c.read() {
		kind := prometheus.GaugeValue
		if strings.HasSuffix(f.name, "_total") {
			kind = prometheus.CounterValue
		}
		metric, err := prometheus.NewConstMetric(c.descs[i], kind, float64(f.value))
		if err != nil {
			metric = prometheus.NewInvalidMetric(c.descs[i], err)
		}
		out <- metric
	}
}
