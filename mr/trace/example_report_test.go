package trace_test

import (
	"context"
	"fmt"
	"strings"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	_ "github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/trace"
)

func ExampleTrace_WriteReport() {
	ctx := context.Background()
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()
	mine := must.Get(pool.New(device.New(dev), pool.Options{}))
	defer mine.Close()
	var page strings.Builder

	t := trace.GenerateServing(10)
	result, err := trace.Replay(ctx, t, mine, trace.ReplayOptions{Timeline: true, WarmPasses: 3})
	must.Do(t.WriteReport(ctx, &page, trace.ReportOptions{
		Comparisons: []trace.Comparison{{Name: "my pool", Result: result, Err: err}},
		ReplayedOn:  dev.String(),
	}))

	fmt.Println(err, strings.Contains(page.String(), "my pool"))
	// Output: <nil> true
}
