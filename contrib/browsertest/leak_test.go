package browsertest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/trace"
)

const (
	leakName = "new_buffer lm/tensors.py:12"
	leakPath = "from remember_hidden metrics.py:31 ← train_step train.py:66 ← main train.py:121"
	firstRow = "#holders > :first-child > .row"
)

func leakingRun(t *testing.T) *trace.Trace { return training{steps: 40, leak: 64}.snapshot(t) }

func TestALeakIsTracedToItsLine(t *testing.T) {
	p := open(t, leakingRun(t))
	p.screenshot("report")
	assert.Equal(t, "A request for 512 MiB failed At 49.16 s (event 4,917) Live 15.2 GiB Reserved 17.3 GiB "+
		"On stream 0x0 Copy stack", p.text("#failure-title")+" "+p.text("#failure .facts")+" "+p.text("#failure .copy"))
	assert.Contains(t, p.text("#failure .stack"), "2 library frames attend /srv/torch/lm/model.py:48")
	assert.Contains(t, p.text("#finding"), "Grew steadily: +2.44 GiB in 39 more blocks")
	assert.Contains(t, p.text("#finding"), leakName+" "+leakPath)
	for _, selector := range []string{"#failure", "#finding", "#timeline", "#inspector"} {
		assert.True(t, p.onScreen(selector), selector)
	}

	p.press("#finding button", kb.Escape)
	require.Empty(t, p.text("#picked"))
	p.click("#finding button")
	p.screenshot("leak")
	assert.Equal(t, leakName+" grew steadily "+leakPath+" 2.50 GiB 40 +2.44 GiB", p.text(firstRow))
	assert.Equal(t, 1, p.count("#holders b.growth"), "weights, optimizer state and activations cancel out")
	assert.Equal(t, "3 library frames new_buffer /srv/torch/lm/tensors.py:12 "+
		"remember_hidden /srv/torch/lm/metrics.py:31 train_step /srv/torch/train.py:66 60 library frames "+
		"main /srv/torch/train.py:121 1 library frame", p.text("#picked .stack"))
	assert.True(t, p.onScreen("#picked .stack"))
	assert.True(t, p.onScreen(firstRow))

	p.click("#picked .copy")
	assert.Equal(t, "Copied", p.text("#picked .copy"))
	var want strings.Builder
	for _, f := range leakStack {
		want.WriteString(strings.TrimSuffix(fmt.Sprintf("%s %s:%d", f.Function, f.File, f.Line), " ??:0") + "\n")
	}
	assert.Equal(t, want.String(), p.clipboard())
}

func TestTheFindingIsTheLeakOrNothing(t *testing.T) {
	t.Run("a large last batch does not hide a leak", func(t *testing.T) {
		p := open(t, training{steps: 20, leak: 64, lastBatch: 3}.snapshot(t))
		assert.Contains(t, p.text(firstRow), "feed_forward")
		assert.Contains(t, p.text("#finding"), leakPath)
	})
	t.Run("a large last batch is no steady growth", func(t *testing.T) {
		p := open(t, training{steps: 20, lastBatch: 3}.snapshot(t))
		assert.Regexp(t, `Grew most: \+6.25 GiB, from .* feed_forward .* may be a large batch`, p.text("#finding"))
		assert.Zero(t, p.count(".badge"))
	})
	t.Run("a leak may begin late", func(t *testing.T) {
		p := open(t, training{steps: 50, leak: 64, leakFrom: 43, lastBatch: 2}.snapshot(t))
		assert.Regexp(t, "Grew steadily: .448 MiB .* "+leakPath, p.text("#finding"))
	})
	t.Run("loading weights is no steady growth", func(t *testing.T) {
		tr := training{}.snapshot(t)
		tr.Events, tr.Slots, tr.Reserved = append(tr.Events[:layers], tr.Events[len(tr.Events)-1]), layers, nil
		p := open(t, tr)
		assert.Regexp(t, "Grew most: .3 GiB .* load_weights", p.text("#finding"))
		assert.Zero(t, p.count(".badge"))
	})
	t.Run("a first forward pass is not called a leak", func(t *testing.T) {
		assert.Regexp(t, "feed_forward .* so do .* one forward pass", open(t, training{}.snapshot(t)).text("#finding"))
	})
	t.Run("three steps are enough", func(t *testing.T) {
		assert.Contains(t, open(t, training{steps: 3, leak: 64}.snapshot(t)).text("#finding"), leakPath)
	})
	for _, steps := range []int{1, 12} { // in one step, the activations pile up all the way to the peak
		t.Run(fmt.Sprint("a sound run has none/steps=", steps), func(t *testing.T) {
			assert.Zero(t, open(t, trace.GenerateTraining(steps)).count("#finding button, .badge"))
		})
	}
	t.Run("a leak needs no failure", func(t *testing.T) {
		tr := leakingRun(t)
		tr.Events = tr.Events[:len(tr.Events)-1]
		assert.Contains(t, open(t, tr).text("#finding"), leakPath)
	})
}

func TestAnyMomentAgainstAnyOther(t *testing.T) {
	p := open(t, twoFloors())
	chosen := func() string {
		return eval[string](p, `[...document.querySelectorAll("#moment :checked, #baseline :checked")]
			.map((input) => input.value).join()`)
	}
	assert.Equal(t, "failure,auto", chosen())
	assert.Equal(t, "190 MiB live in 2 blocks at 1 s (event 2): +90 MiB since the start.", p.text("#totals"))

	p.click("#moment [value=end]")
	p.click("#baseline [value=peak]")
	assert.Equal(t, "180 MiB live in 2 blocks at the end: −10 MiB since 0 ns (event 1).", p.text("#totals"))
	assert.Equal(t, "cache 80 MiB 1 +80 MiB weights 100 MiB 1 ±0 B "+
		"scratch: attend src/model.py:7 from main run.py 0 B 0 −90 MiB", p.text("#holders"))
	p.click("#moment [value=start]")
	assert.Equal(t, "100 MiB live in 1 block at the start: −90 MiB against 0 ns (event 1).", p.text("#totals"))

	x, y := p.at("#timeline", 0.72, 0.5)
	p.do(chromedp.MouseClickXY(x, y))
	assert.Equal(t, "peak", chosen(), "no name stands for this moment")
	assert.Contains(t, p.text("#totals"), "100 MiB live in 1 block at 2 s (event 3)")
	x, y = p.at("#timeline", 0.5, 0.5)
	p.do(chromedp.MouseClickXY(x, y, chromedp.ButtonModifiers(chromedp.ModifierShift)))
	assert.Contains(t, p.text("#totals"), "(event 3): −90 MiB since 1 s (event 2).")

	p.press("#timeline", kb.Home+kb.ArrowRight+"b"+kb.End+kb.ArrowLeft)
	assert.Contains(t, p.text("#totals"), "at 20 s (event 4): −10 MiB since 0 ns (event 1).")
	p.click(`#baseline [value="this moment"]`)
	assert.Contains(t, p.text("#totals"), "±0 B since 20 s")
}

func TestSearchFindsAnyFrame(t *testing.T) {
	p := open(t, leakingRun(t))
	weightsColour := p.colour(0.95, 0.15)
	p.search("Remember")
	p.screenshot("search")
	assert.Contains(t, p.text("#totals"), "2.50 GiB live in 40 matching blocks")
	assert.Contains(t, p.text("#matches"), "40 blocks of the whole trace match, with at most 2.50 GiB live at once.")
	assert.Equal(t, 1, p.count("#holders > li"))
	assert.True(t, p.onScreen(firstRow))
	assert.Equal(t, "matches all others", p.text("#legend"))
	assert.NotEqual(t, weightsColour, p.colour(0.95, 0.15))
	assert.NotEqual(t, p.colour(0.95, 0.9), p.colour(0.95, 0.15), "the weights do not match")
	p.click(firstRow)
	p.click(".blocks > :last-child")
	assert.Equal(t, 40, p.count("#holders [data-block]"))

	p.search(`optim\adam.py`) // a file of a library
	assert.Contains(t, p.text("#totals"), "6 GiB live in 24 matching blocks")
	p.click(firstRow)
	assert.Equal(t, "_init_group", p.text("#picked mark"))

	p.search("mmback") // none of these is live at the failure
	assert.Contains(t, p.text("#totals"), "0 B live in 0 matching blocks")
	p.click("#matches button")
	assert.Contains(t, p.text("#totals"), "1.50 GiB live in 24 matching blocks")

	p.search("(zz")
	assert.Equal(t, "No block matches.", p.text("#matches")+p.text("#holders"))
	p.search("")
	assert.Contains(t, p.text("#legend"), "new_buffer tensors.py:12 ← remember_hidden metrics.py:31")
}

func TestSearchFindsALabel(t *testing.T) {
	p := open(t, twoFloors())
	p.search("weig")
	assert.Equal(t, "weights 100 MiB 1 ±0 B", p.text("#holders"))
}

func TestEachOfSeveralFailuresIsShown(t *testing.T) {
	tr := twoFloors()
	tr.Events = append(tr.Events, trace.Event{Action: trace.Fail, Size: 77 * mib, Stack: 1, Time: tr.Events[4].Time})
	p := open(t, tr)
	assert.Equal(t, "A request for 77 MiB failed ‹ failure 2 of 2 › At 20 s (event 5) Live 180 MiB Reserved 256 MiB "+
		"On stream 0xa attend src/model.py:7 main run.py Copy stack", p.text("#failure"))
	p.click("#failure .copy")
	assert.Equal(t, "attend src/model.py:7\nmain run.py\n", p.clipboard())

	p.click("#earlier-failure")
	assert.Contains(t, p.text("#failure"), "700 MiB failed ‹ failure 1 of 2 › At 1 s (event 2) Live 190 MiB")
	assert.Contains(t, p.text("#totals"), "at 1 s (event 2)")
}
