package prommr_test

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpumr/gpumr/contrib/prommr"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pool"
)

func Example() {
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()
	p := must.Get(pool.New(device.New(dev), pool.Options{}))
	defer p.Close()
	tenant := must.Get(adapt.NewBudget(1<<30, adapt.BudgetOptions{}))

	registry := prometheus.NewRegistry()
	registry.MustRegister(
		prommr.NewPoolCollector(dev.String(), p),
		prommr.NewBudgetCollector("search", tenant),
	)

	buf := must.Get(mr.Make[float32](adapt.Charge(p, tenant), 1024, nil))
	defer buf.Free()
	for _, family := range must.Get(registry.Gather()) {
		if family.GetName() == "gpumr_budget_live_bytes" {
			m := family.GetMetric()[0]
			fmt.Println(m.GetLabel()[0].GetValue(), m.GetGauge().GetValue())
		}
	}
	// Output: search 4096
}
