package main

import (
	"fmt"
	"image"
	"math"
	"slices"
	"strings"
)

const chartHead = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 920 830" role="img">
<title>The priced job, warm time and memory, for gpumr and other allocators</title>
<style>
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --grid: #e4e8ec; --ours: #0a66d6; --peer: #87919c }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --faint: #9aa4af; --grid: #252c35; --ours: #58a6ff; --peer: #7d8793 }
}
.paper { fill: var(--paper) }
line { stroke: var(--grid) }
text { font: 12px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: var(--faint) }
circle { stroke: var(--paper); stroke-width: 1.5 }
.title { font-size: 19px; font-weight: 600; fill: var(--ink) }
.panel { font-size: 14px; font-weight: 600; fill: var(--ink) }
.ours { fill: var(--ours); font-weight: 600 }
circle.peer, rect.peer { fill: var(--peer) }
rect.unsafe { fill: none; stroke: var(--peer) }
text.ours, text.peer { font-size: 13px; paint-order: stroke; stroke: var(--paper); stroke-width: 4px }
text.peer { fill: var(--ink) }
</style>
<rect class="paper" width="920" height="830" rx="8"/>
<text class="title" x="24" y="36">The priced job: a cold pass and 100 warm ones, in ms</text>
`

type chart struct{ strings.Builder }

type dot struct {
	contender
	time, memory float64
}

func (c *comparison) chart() string {
	var svg chart
	svg.WriteString(chartHead)
	svg.text(image.Pt(24, 57), "", "start", "Geometric means; shorter is better. Nothing ran on a GPU: "+
		"driver calls were counted, and are charged at other people's published prices.")
	for i, s := range []set{oneStream, manyStreams} {
		title := fmt.Sprintf("%d workloads on %s", len(c.in(s)), s.about())
		svg.barPanel(image.Rect(144, 104, 400, 364).Add(image.Pt(456*i, 0)), title, c.bars(s))
	}
	svg.text(image.Pt(24, 416), "title", "start", "Warm time against memory: lower left is better")
	svg.text(image.Pt(24, 437), "", "start",
		"The workloads on one stream. Times are measured on a simulator or a fake driver, and leave the prices out.")
	svg.scatterPanel(image.Rect(64, 492, 440, 772), "Peak reserved in the job, beyond the live peak",
		c.dots(reservedInJob))
	svg.scatterPanel(image.Rect(520, 492, 896, 772), "Smallest device that works, beyond the live peak",
		c.dots(smallestDevice))
	return svg.String() + "</svg>\n"
}

func (c *comparison) dots(memory metric) (dots []dot) {
	for _, who := range c.contenders {
		if ratio := c.mean(memory, oneStream)(who); ratio > 0 {
			dots = append(dots, dot{who, c.mean(nsPerOp, oneStream)(who), ratio})
		}
	}
	return dots
}

func (who contender) class() string {
	if who.ours {
		return "ours"
	}
	return "peer"
}

// An axis is a logarithmic scale.
type axis struct{ least, most float64 }

func newAxis(dots []dot, value func(dot) float64) axis {
	const margin = 1.6
	a := axis{least: math.Inf(1)}
	for _, d := range dots {
		a = axis{min(a.least, value(d)/margin), max(a.most, value(d)*margin)}
	}
	return a
}

func (a axis) offset(value float64, length int) int {
	return int(float64(length) * math.Log(value/a.least) / math.Log(a.most/a.least))
}

func (a axis) ticks() (ticks []float64) {
	for decade := 0.1; decade < a.most; decade *= 10 {
		ticks = append(ticks, decade, 2*decade, 5*decade)
	}
	return slices.DeleteFunc(ticks, func(tick float64) bool { return tick < a.least || tick > a.most })
}

// excess returns the percentage of memory beyond the live peak, kept above 0 for the logarithm.
func (d dot) excess() float64 { return max(100*(d.memory-1), 0.1) }

func (svg *chart) scatterPanel(area image.Rectangle, title string, dots []dot) {
	across, up := newAxis(dots, func(d dot) float64 { return d.time }), newAxis(dots, dot.excess)
	place := func(time, excess float64) image.Point {
		return image.Pt(area.Min.X+across.offset(time, area.Dx()), area.Max.Y-up.offset(excess, area.Dy()))
	}
	svg.text(area.Min.Sub(image.Pt(40, 18)), "panel", "start", title)
	svg.text(area.Max.Add(image.Pt(-area.Dx()/2, 40)), "", "middle", "ns for an allocation or a free (log scales)")
	for _, excess := range up.ticks() {
		at := place(across.least, excess)
		svg.line(at, image.Pt(area.Max.X, at.Y))
		svg.text(at.Add(image.Pt(-8, 4)), "", "end", fmt.Sprintf("%g%%", excess))
	}
	for _, time := range across.ticks() {
		at := place(time, up.least)
		svg.line(at, image.Pt(at.X, area.Min.Y))
		svg.text(at.Add(image.Pt(0, 20)), "", "middle", fmt.Sprint(time))
	}

	var taken []image.Rectangle
	for _, d := range dots {
		at := place(d.time, d.excess())
		taken = append(taken, image.Rectangle{at, at}.Inset(-6))
	}
	var circles strings.Builder // drawn last, so that no label's halo cuts one
	for _, d := range dots {
		at, class := place(d.time, d.excess()), d.class()
		box := placeLabel(at, d.name, area, taken)
		taken = append(taken, box)
		svg.text(image.Pt(box.Min.X+box.Dx()/2, box.Max.Y-3), class, "middle", d.name)
		fmt.Fprintf(&circles, `<circle class=%q cx="%d" cy="%d" r="6"><title>%s: %.1f ns, %.3f×</title></circle>`+"\n",
			class, at.X, at.Y, d.name, d.time, d.memory)
	}
	svg.WriteString(circles.String())
}

// placeLabel returns the first box around a dot that is within the plot's width and overlaps nothing.
func placeLabel(at image.Point, label string, area image.Rectangle, taken []image.Rectangle) image.Rectangle {
	const gap, height = 9, 14
	width := 7*len(label) + 4*strings.Count(label, "m") + 4 // near enough in any font
	var box image.Rectangle
	for _, corner := range []image.Point{
		{gap, -height / 2}, {-gap - width, -height / 2}, {-width / 2, -gap - height}, {0, -gap - height},
		{-width, -gap - height}, {gap, 0}, {-width / 2, gap}, {-width / 2, -gap - 2*height},
	} {
		box = image.Rect(0, 0, width, height).Add(at).Add(corner)
		if box.In(area.Inset(-2)) && !slices.ContainsFunc(taken, box.Overlaps) {
			break
		}
	}
	return box
}

func (svg *chart) line(from, to image.Point) {
	fmt.Fprintf(svg, `<line x1="%d" y1="%d" x2="%d" y2="%d"/>`+"\n", from.X, from.Y, to.X, to.Y)
}

func (svg *chart) text(at image.Point, class, anchor, text string) {
	fmt.Fprintf(svg, `<text class=%q x="%d" y="%d" text-anchor=%q>%s</text>`+"\n", class, at.X, at.Y, anchor, text)
}
