package main

import (
	"fmt"
	"runtime"
	"strings"

	"github.com/gpumr/gpumr/internal/units"
)

// A page is Markdown in the making.
type page struct{ strings.Builder }

// table starts a table, whose columns after the first few hold figures.
func (p *page) table(title string, textColumns int, headings ...string) {
	fmt.Fprintf(p, "\n### %s\n\n", title)
	p.row(headings...)
	p.WriteString(strings.Repeat("|---", textColumns) + strings.Repeat("|--:", len(headings)-textColumns) + "|\n")
}

func (p *page) row(cells ...string) { fmt.Fprintf(p, "| %s |\n", strings.Join(cells, " | ")) }

func (c *comparison) tables() string {
	var p page
	fmt.Fprintf(&p, "Measured with %s on %s/%s with %d CPUs. A time is the median of %d interleaved runs of %v.\n",
		runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), c.rounds, c.warmTime)
	p.table("Targets", 3, "resource", "target", "outcome", "measured")
	for _, t := range c.targets() {
		outcome := "**missed**"
		if t.met {
			outcome = "met"
		}
		p.row("`"+t.resource+"`", t.goal, outcome, t.measured)
	}
	c.metricTable(&p, "Time: ns for an allocation or a free", nsPerOp, "%.1f")
	c.metricTable(&p, "Peak reserved, over the live peak", reserved, "%.3f")
	c.metricTable(&p, "Smallest device that works, over the live peak", smallestDevice, "%.3f")
	c.pagesTable(&p)
	return p.String() + "\n"
}

func (c *comparison) metricTable(p *page, title string, m metric, format string) {
	headings := []string{"trace"}
	for _, who := range c.contenders {
		if c.worst(m, who) > 0 {
			headings = append(headings, who.name)
		}
	}
	p.table(title, 1, headings...)
	row := func(name, emphasis string, figure func(contender) float64) {
		cells := []string{emphasis + name + emphasis}
		for _, heading := range headings[1:] {
			cell := "–"
			if f := figure(c.named(heading)); f > 0 {
				cell = emphasis + fmt.Sprintf(format, f) + emphasis
			}
			cells = append(cells, cell)
		}
		p.row(cells...)
	}
	rows := func(realOnes bool) {
		for _, w := range c.workloads {
			if w.real == realOnes && m(w, c.contenders[0]) > 0 {
				row(w.name, "", func(who contender) float64 { return m(w, who) })
			}
		}
	}
	rows(true)
	row("geometric mean", "**", func(who contender) float64 { return c.mean(m, who) })
	row("worst", "**", func(who contender) float64 { return c.worst(m, who) })
	rows(false)
}

func (c *comparison) pagesTable(p *page) {
	headings := []string{"trace"}
	for _, factor := range smallDeviceFactors {
		for _, name := range pagers {
			headings = append(headings, fmt.Sprintf("%s at %.2f", name, factor))
		}
	}
	p.table("Map calls (and bytes moved) in a warm pass, on a device little larger than the live peak", 1, headings...)
	for _, w := range c.realWorkloads() {
		cells := []string{w.name}
		for _, factor := range smallDeviceFactors {
			for _, name := range pagers {
				s, fitted := w.onSmallDevice[smallDeviceRun{name, factor}]
				cells = append(cells, describeMoves(s, fitted, c.named(name)))
			}
		}
		p.row(cells...)
	}
}

func describeMoves(s sample, fitted bool, who contender) string {
	const smallPage, largePage = 2 * units.MiB, 20 * units.MiB // PyTorch's
	switch {
	case !fitted:
		return "out of memory"
	case s.mapCalls == 0:
		return "0"
	case who.ours:
		return fmt.Sprintf("%.1f (%s)", s.mapCalls, units.Format(int(s.moved)))
	}
	return fmt.Sprintf("%.1f (%s to %s)",
		s.mapCalls, units.Format(int(s.mapCalls*smallPage)), units.Format(int(s.mapCalls*largePage)))
}
