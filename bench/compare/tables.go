package main

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/gpumr/gpumr/internal/lineup"
)

// A table is Markdown in the making.
type table struct{ strings.Builder }

// start writes the headings of a table, whose columns after the first few hold figures.
func (t *table) start(textColumns int, headings ...string) {
	t.row(headings...)
	t.WriteString(strings.Repeat("|---", textColumns) + strings.Repeat("|--:", len(headings)-textColumns) + "|\n")
}

func (t *table) row(cells ...string) { fmt.Fprintf(t, "| %s |\n", strings.Join(cells, " | ")) }

// A column gives one figure of each contender.
type column struct {
	heading, format string
	set             set
	of              figure
}

// cell puts the figure in brackets if it is for several streams and the contender ignores streams.
func (col column) cell(who contender) string {
	switch f := col.of(who); {
	case f == 0:
		return "–"
	case col.set == manyStreams && who.ignoresStreams:
		return "(" + fmt.Sprintf(col.format, f) + ")"
	default:
		return fmt.Sprintf(col.format, f)
	}
}

// figures writes a table with a row for each contender. It leaves out the columns that a partial run has not measured.
func (t *table) figures(contenders []contender, name func(contender) string, columns ...column) {
	columns = slices.DeleteFunc(columns, func(col column) bool {
		return !slices.ContainsFunc(contenders, func(who contender) bool { return col.of(who) > 0 })
	})
	headings := []string{"Allocator"}
	for _, col := range columns {
		headings = append(headings, col.heading)
	}
	t.start(1, headings...)
	for _, who := range contenders {
		cells := []string{name(who)}
		for _, col := range columns {
			cells = append(cells, col.cell(who))
		}
		t.row(cells...)
	}
}

// summary returns the results for docs/performance.md.
func (c *comparison) summary() string {
	var t table
	fmt.Fprintf(&t, "Measured on %s,\nwith %s on %s/%s. A time is the median of %d interleaved runs.\n",
		describeProcessor(), runtime.Version(), runtime.GOOS, runtime.GOARCH, c.plan.rounds)
	for _, s := range []set{oneStream, manyStreams} {
		if len(c.in(s)) == 0 {
			continue
		}
		fmt.Fprintf(&t, "\n### %d workloads on %s\n\n", len(c.in(s)), s.about())
		t.figures(c.contenders, func(who contender) string { return "`" + who.name + "`" },
			column{"Priced job, ms", "%.1f", s, c.mean(pricedJob, s)},
			column{"Driver allocations", "%.0f", s, c.mean(coldAllocations, s)},
			column{"Warm time, ns", "%.1f", s, c.mean(nsPerOp, s)},
			column{"Reserved, cold pass", "%.3f", s, c.mean(reserved, s)},
			column{"Reserved, whole job", "%.3f", s, c.mean(reservedInJob, s)},
			column{"Smallest device", "%.3f", s, c.mean(smallestDevice, s)},
			column{"Smallest device, worst trace", "%.3f", s, c.worst(smallestDevice, s)})
	}
	return t.String()
}

// headlineNames has the contenders that the README shows, with the names that it gives them.
var headlineNames = map[string]string{
	"pool":             "gpumr, `pool.New`",
	"caching":          "**gpumr, `caching`**",
	"rmm-pool":         "RMM, pool",
	"rmm-binning":      "RMM, binning",
	"thrust-sync":      "Thrust, synchronized pool",
	"torch":            "PyTorch",
	"torch-expandable": "PyTorch, expandable segments",
}

// headline returns the README's table.
func (c *comparison) headline() string {
	name := func(who contender) string { return headlineNames[who.name] }
	var t table
	t.figures(slices.DeleteFunc(slices.Clone(c.contenders), func(who contender) bool { return name(who) == "" }), name,
		column{"Priced job, ms", "%.0f", oneStream, c.mean(pricedJob, oneStream)},
		column{"On several streams, ms", "%.0f", manyStreams, c.mean(pricedJob, manyStreams)},
		column{"Warm time, ns", "%.0f", oneStream, c.mean(nsPerOp, oneStream)},
		column{"Reserved / live peak", "%.2f", oneStream, c.mean(reservedInJob, oneStream)},
		column{"Smallest device / live peak, worst trace", "%.2f", oneStream, c.worst(smallestDevice, oneStream)})
	return t.String()
}

func pricesTable() string {
	var t table
	t.WriteString("\n### Prices\n\n")
	t.start(4, "Call", "In CUDA", "Card", "Source", "µs")
	for _, price := range lineup.Published {
		t.row("`"+price.Call.String()+"`", "`"+price.CUDA+"`", price.Card, price.Source,
			fmt.Sprint(float64(price.Time)/float64(time.Microsecond)))
	}
	return t.String()
}

// describeProcessor reads Linux's description of the processor, since the peers run only on Linux.
func describeProcessor() string {
	name := "an unknown processor"
	info, _ := os.ReadFile("/proc/cpuinfo") // without it, the name stays unknown
	if match := regexp.MustCompile(`model name\s*: (.+)`).FindSubmatch(info); match != nil {
		name = string(match[1])
	}
	return fmt.Sprintf("%d CPUs of %s", runtime.NumCPU(), name)
}
