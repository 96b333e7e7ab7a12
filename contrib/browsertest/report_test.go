package browsertest

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/trace"
)

const (
	mib  = 1 << 20
	base = 0x7f00_0000_0000
)

// twoFloors fills the lower half of the map with the weights. In the upper half, a scratch block lives through the
// second and third fifths of the events, and a cache through the last.
func twoFloors() *trace.Trace {
	return &trace.Trace{
		Name: "two floors", Slots: 2, HasAddresses: true, Streams: []uint64{0xa, 0xb},
		Labels: []string{"", "weights", "scratch", "cache"}, Stacks: [][]int32{nil, {0, 1}},
		Frames:   []trace.Frame{{Function: "attend", File: "src/model.py", Line: 7}, {Function: "main", File: "run.py"}},
		Reserved: []trace.Level{{Bytes: 256 * mib}},
		Events: []trace.Event{
			{Addr: base, Size: 100 * mib, Label: 1, Preexisting: true},
			{Addr: base + 100*mib, Size: 90 * mib, Slot: 1, Label: 2, Stack: 1, Stream: 1},
			{Action: trace.Fail, Size: 700 * mib, Time: time.Second},
			{Action: trace.Free, Addr: base + 100*mib, Size: 90 * mib, Slot: 1, Time: 2 * time.Second},
			{Addr: base + 100*mib, Size: 80 * mib, Slot: 1, Label: 3, Time: 20 * time.Second},
		},
	}
}

func TestFiguresAndHolders(t *testing.T) {
	p := open(t, twoFloors())
	assert.Equal(t, "Peak live 190 MiB at 0 ns (event 1) Peak reserved 256 MiB 35% above live, as recorded "+
		"Live at the end 180 MiB in 2 blocks Allocations 3 on 2 streams", p.text("#figures"))
	p.click("#order [value=size]")
	assert.Equal(t, "weights 100 MiB 1 ±0 B scratch: attend src/model.py:7 from main run.py 90 MiB 1 +90 MiB",
		p.text("#holders"))
	assert.Empty(t, p.text("#comparison"))
}

func TestHoverShowsSizeStreamAndStack(t *testing.T) {
	p := open(t, twoFloors())
	assert.Equal(t, "90 MiB 94,371,840 bytes Label scratch On stream 0xb Address 0x7f0006400000 "+
		"Allocated 0 ns (event 1) Lives 2 s · 2 events attend src/model.py:7 main run.py", p.hover("#map", 0.4, 0.8))
	assert.Contains(t, p.hover("#map", 0.4, 0.3), "Allocated before the history Lives to the end")
	assert.Empty(t, p.hover("#map", 0.72, 0.8))
	assert.Equal(t, "100 MiB live At 2 s (event 3) Reserved 256 MiB weights 100 MiB", p.hover("#timeline", 0.72, 0.5))

	p.click("#axis [value=time] + span")
	assert.Empty(t, p.hover("#map", 0.4, 0.8), "the scratch block is gone after a tenth of the time")
}

func TestZoomByDragWheelAndButtons(t *testing.T) {
	p := open(t, twoFloors())
	const corner = 0.2
	require.Contains(t, p.hover("#map", 0.5, corner), "weights")
	fromX, fromY := p.at("#map", 0.3, 0.65)
	toX, toY := p.at("#map", 0.6, 0.9)
	p.do(chromedp.DragAndDropXY(fromX, fromY, toX, toY, 2))
	assert.Contains(t, p.hover("#map", 0.5, corner), "scratch")
	p.click("#reset")
	assert.Contains(t, p.hover("#map", 0.5, corner), "weights")

	x, y := p.at("#map", 0.4, 0.95)
	for range 2 {
		assert.True(t, p.wheel(x, y, -300, chromedp.ModifierCtrl))
	}
	assert.Contains(t, p.hover("#map", 0.5, corner), "scratch")
	p.click("#zoom-out")
	assert.Contains(t, p.hover("#map", 0.5, 0.1), "weights")
}

func TestTheKeyboardZoomsMovesAndPicks(t *testing.T) {
	p := open(t, twoFloors())
	for _, step := range [][2]string{
		{kb.Escape + "n", "weights"}, {"n", "scratch"}, {"n", "cache"}, {"p", "scratch"},
		{kb.Escape + "++" + strings.Repeat(kb.ArrowUp, 4) + "n", "scratch"}, // the weights are out of view
		{kb.Escape + "0n", "weights"},
	} {
		p.press("#map", step[0])
		assert.Contains(t, p.text("#picked"), "Label "+step[1], "after %q", step[0])
	}
	p.press("#map", kb.Escape)
	assert.Empty(t, p.text("#picked"))
}

func TestResourcesAreComparedAndMapped(t *testing.T) {
	flipped := trace.Result{
		Addrs: []uint64{base + 90*mib, base, 0, base, base}, PeakReserved: 209 * mib, NsPerOp: 25,
		Reserved: []trace.Level{{Bytes: 209 * mib}},
	}
	p := open(t, twoFloors(),
		trace.Comparison{Name: "flip", Result: flipped, MinCapacity: 201 * mib},
		trace.Comparison{Name: "tiny", Err: errors.New("out of memory")})
	assert.Equal(t, "recorded the traced program's own, with all that it did before 256 MiB 35% – – "+
		"flip 209 MiB 10% 201 MiB 25 ns tiny out of memory – –", p.text("tbody"))
	assert.Empty(t, p.text("#advice"), "the page draws no conclusion of its own")

	p.click("#allocator [value=flip] + span")
	assert.Contains(t, p.hover("#map", 0.4, 0.8), "weights")
	assert.Contains(t, p.hover("#timeline", 0.4, 0.5), "Reserved 209 MiB")
}

func TestAdviceIsShownWordForWord(t *testing.T) {
	advice := []string{"With pool, the run needs 5.01 GiB.", "That counts the request that failed."}
	p := openFile(t, writeReport(t, twoFloors(), trace.ReportOptions{Advice: advice}))
	assert.Equal(t, strings.Join(advice, " "), p.text("#advice"))
	assert.True(t, p.onScreen("#advice"))
}

func TestSizesAreRoundedAsTheCommandRoundsThem(t *testing.T) {
	tr := twoFloors()
	tr.Events[2].Size, tr.Source.UnlistedLive = 1152*mib, 10*mib // 1.125 GiB, which is a tie
	assert.Regexp(t, "for 1.12 GiB failed .* Live 200 MiB, with 10 MiB that is not listed Reserved 256 MiB",
		open(t, tr).text("#failure"))
}

func TestTheChartsFollowTheThemeAndANarrowWindow(t *testing.T) {
	p := open(t, twoFloors(), trace.Comparison{Name: "pool", Result: trace.Result{PeakReserved: 200 * mib}})
	assert.Equal(t, [3]int{255, 255, 255}, p.colour(0.72, 0.8))
	p.prefer("dark")
	p.do()
	assert.Less(t, p.colour(0.72, 0.8)[0], 50)

	p.do(chromedp.EmulateViewport(340, 900))
	assert.Zero(t, eval[int](p, "document.documentElement.scrollWidth - document.documentElement.clientWidth"))
	assert.InDelta(t, p.box("#map").Width, eval[int](p, `document.querySelector("#map canvas").width`), 1)
	assert.Contains(t, p.hover("#map", 0.5, 0.8), "scratch")
}

func TestHostileTextStaysText(t *testing.T) {
	const hostile = `</title></script><!--<img/src=x/onerror=alert(1)>"'&amp;{{data}}`
	tr := twoFloors()
	tr.Name, tr.Warnings, tr.Labels[2] = hostile, []string{hostile}, hostile
	tr.Frames[0] = trace.Frame{Function: hostile, File: hostile + ".py"}
	tr.Events[2].Stack, tr.Events[2].Label = 1, 2
	p := openFile(t, writeReport(t, tr, trace.ReportOptions{Advice: []string{hostile}, Comparisons: []trace.Comparison{
		{Name: hostile, Result: trace.Result{Addrs: make([]uint64, 5)}, MinCapacity: 1},
		{About: hostile, Err: errors.New(hostile)},
	}}))
	assert.Contains(t, p.hover("#timeline", 0.4, 0.5), hostile)
	p.hover("#map", 0.4, 0.8)

	for _, selector := range []string{
		"h1", "#notes", "#allocator", "#legend", "#tip .facts", "#tip .stack", "#picked", "#holders",
		"#failure .facts", "#failure .stack", "#finding", "#advice", "tr:last-child th span.muted", ".failed",
	} {
		assert.Contains(t, p.text(selector), hostile, selector)
	}
	assert.Contains(t, eval[string](p, "document.title"), hostile)
	assert.Equal(t, 2, eval[int](p, `document.querySelectorAll("img, script").length`))
}

func TestTracesThatLackSomething(t *testing.T) {
	t.Run("blocks", func(t *testing.T) {
		p := open(t, &trace.Trace{})
		assert.Equal(t, "The trace has no blocks.", p.text("#status"))
		assert.Empty(t, p.text("#figures")+p.text("#holding")+p.text("#addresses")+p.text("#inspector"))
	})
	t.Run("blocks, but not a failure", func(t *testing.T) {
		p := open(t, &trace.Trace{Events: []trace.Event{{Action: trace.Fail, Size: 1 << 60, Stream: trace.NilStream}}})
		assert.Equal(t, "The trace has no blocks.", p.text("#status"))
		assert.Equal(t, "A request for 1 EiB failed At event 1 Live 0 B Reserved unknown On host order "+
			"The trace has no stack for it.", p.text("#failure"))
	})
	t.Run("history", func(t *testing.T) {
		tr := twoFloors()
		tr.Events, tr.Slots = tr.Events[:1], 1
		p := open(t, tr)
		assert.Equal(t, "no history", p.text("#about"))
		assert.Equal(t, "Peak live unknown the trace has no history Live 100 MiB in 1 block Reserved 256 MiB",
			p.text("#figures"))
		assert.Equal(t, "weights 100 MiB 1", p.text("#holders"))
		assert.Empty(t, p.text("#history")+p.text("#moments"))
		assert.True(t, strings.HasSuffix(p.hover("#map", 0.5, 0.5), "Address 0x7f0000000000"))
	})
	t.Run("addresses, stacks and times", func(t *testing.T) {
		p := open(t, &trace.Trace{Slots: 2, Events: []trace.Event{
			{Size: 3 * mib, Stream: trace.NilStream}, {Slot: 1, Stream: trace.NilStream},
		}})
		assert.Contains(t, p.text("#map-about"), "no usable addresses")
		assert.Contains(t, p.text("#holders"), "blocks of 3 MiB")
		assert.Equal(t, "3 MiB 3,145,728 bytes On host order Allocated event 1 Lives to the end", p.hover("#map", 0.6, 0.5))
	})
}

func TestAMillionEventsCostOnlyWhatIsInView(t *testing.T) {
	const blocks, slots = 500_000, 1000
	tr := &trace.Trace{Slots: slots, HasAddresses: true, Streams: []uint64{0}}
	for i := range blocks + slots {
		slot := i % slots
		block := trace.Event{Addr: uint64(base + slot*mib), Size: mib, Slot: int32(slot), Time: time.Duration(i) * 1234}
		if free := block; i >= slots {
			free.Action = trace.Free
			tr.Events = append(tr.Events, free)
		}
		if i < blocks {
			tr.Events = append(tr.Events, block)
		}
	}
	path := writeReport(t, tr, trace.ReportOptions{})
	p := openFile(t, path)
	info, err := os.Stat(path)
	require.NoError(t, err)
	assert.Less(t, info.Size(), int64(len(tr.Events)), "bytes")
	p.click("#holders .row")
	assert.Less(t, p.count("*"), 300)
	assert.Contains(t, p.text("#about"), "1,000,000 events")
	assert.Equal(t, blocks, p.looked())
	assert.Contains(t, p.hover("#map", 0.5, 0.5), "1,048,576 bytes")
	colour := p.colour(0.5, 0.5)
	assert.Less(t, slices.Min(colour[:]), 100, "blocks far thinner than a pixel add up to a solid colour")

	assert.Equal(t, "500000", eval[string](p, `new Promise((resolve) => {
		document.querySelector("#zoom-in").click();
		requestAnimationFrame(() => resolve(document.querySelector("#map").dataset.looked));
	})`), "the first frame of a zoom stretches the picture that it has")
	p.press("#map", strings.Repeat("+", 8))
	assert.Less(t, p.looked(), 3*slots)
	assert.Contains(t, p.hover("#map", 0.5, 0.5), "1,999 events")
}
