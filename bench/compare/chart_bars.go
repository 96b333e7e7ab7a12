package main

import (
	"cmp"
	"fmt"
	"image"
	"slices"
)

// A bar is a contender's priced job on a set of workloads.
type bar struct {
	contender
	ms     float64
	unsafe bool
}

// bars returns a set's bars, shortest first, but with those that are no rivals at the end.
func (c *comparison) bars(s set) []bar {
	var rivals, others []bar
	for _, who := range c.contenders {
		switch ms := c.mean(pricedJob, s)(who); {
		case ms == 0:
		case s == manyStreams && who.ignoresStreams:
			others = append(others, bar{who, ms, true})
		default:
			rivals = append(rivals, bar{who, ms, false})
		}
	}
	slices.SortStableFunc(rivals, func(a, b bar) int { return cmp.Compare(a.ms, b.ms) })
	return append(rivals, others...)
}

// barPanel draws bars on a linear scale, with their names to the left of the area and their figures after their ends.
func (svg *chart) barPanel(area image.Rectangle, title string, bars []bar) {
	const thickness = 16
	svg.text(area.Min.Sub(image.Pt(120, 12)), "panel", "start", title)
	longest := 0.0
	for _, b := range bars {
		longest = max(longest, b.ms)
	}
	for i, b := range bars {
		at := area.Min.Add(image.Pt(0, 4+i*area.Dy()/len(bars)))
		length, class, label := max(int(float64(area.Dx())*b.ms/longest), 1), b.class(), fmt.Sprintf("%.0f", b.ms)
		if b.unsafe {
			class, label = "unsafe", label+", but it ignores streams"
		}
		fmt.Fprintf(svg, `<rect class=%q x="%d" y="%d" width="%d" height="%d"><title>%s: %.1f ms</title></rect>`+"\n",
			class, at.X, at.Y, length, thickness, b.name, b.ms)
		name := b.name
		if b.ours {
			name = "gpumr " + name
		}
		svg.text(at.Add(image.Pt(-8, thickness-4)), b.class(), "end", name)
		svg.text(at.Add(image.Pt(length+6, thickness-4)), b.class(), "start", label)
	}
}
