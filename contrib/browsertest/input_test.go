package browsertest

import (
	"fmt"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/trace"
)

func TestTheWheelScrollsThePageEvenOverAFocusedChart(t *testing.T) {
	p := open(t, twoFloors())
	for _, chart := range []string{"#map", "#timeline"} {
		x, y := p.at(chart, 0.4, 0.5)
		p.do(chromedp.MouseClickXY(x, y))
		require.Equal(t, 1, p.count(chart+":focus"))
		before, pixels := eval[float64](p, "scrollY"), map[string]float64{"#map": -100, "#timeline": 100}[chart]
		require.False(t, p.wheel(x, y, pixels, 0), chart)
		eval[chromedp.Void](p, fmt.Sprintf(
			`(async () => { while (scrollY === %v) await new Promise(requestAnimationFrame); })()`, before))
		assert.Equal(t, 1, p.count("#reset[aria-disabled=true]"), "nothing is zoomed")
	}
}

func TestAPickedBlocksStackIsOnScreen(t *testing.T) {
	p := open(t, leakingRun(t))
	for _, window := range [][2]int64{{1366, 768}, {390, 844}} {
		p.do(chromedp.EmulateViewport(window[0], window[1]), chromedp.KeyEvent(kb.Escape))
		eval[chromedp.Void](p, "scrollTo(0, 0)")
		p.screenshot(fmt.Sprint("top-", window[0]))
		p.do(chromedp.MouseClickXY(p.at("#map", 0.6, 0.15)))
		p.screenshot(fmt.Sprint("picked-", window[0]))
		assert.Contains(t, p.text("#picked .stack"), "load_weights /srv/torch/lm/checkpoint.py:44")
		for _, selector := range []string{"#picked .stack", "#picked .copy", "#map"} {
			assert.True(t, p.onScreen(selector), "%s at %v", selector, window)
		}
		p.click("#picked summary")
		assert.Contains(t, p.text("#picked .stack"), "empty_cuda")
		assert.Zero(t, eval[int](p, "document.documentElement.scrollWidth - document.documentElement.clientWidth"))
		p.prefer("dark")
	}
}

// focusIsVisible reports whether the focus is on the screen, and has a ring.
func (p tab) focusIsVisible() bool {
	return p.count(":focus") == 1 && p.onScreen(":focus") && eval[bool](p, `(e =>
		getComputedStyle(e.type === "radio" ? e.nextSibling : e).outlineStyle !== "none")(document.activeElement)`)
}

func TestTheFocusStaysVisible(t *testing.T) {
	tr := twoFloors()
	for i := range 10 { // more holders and more blocks than are listed at first
		tr.Labels = append(tr.Labels, string(rune('a'+i)))
		for _, label := range []int{3, len(tr.Labels) - 1} {
			tr.Events = append(tr.Events, trace.Event{
				Addr: uint64(base + (200+tr.Slots)*mib), Size: mib, Slot: int32(tr.Slots), Label: int32(label),
				Time: tr.Events[4].Time,
			})
			tr.Slots++
		}
	}
	p := open(t, tr)
	p.do(chromedp.EmulateViewport(700, 768)) // where the picked block lies over the page
	p.click("#moment [value=end]")
	for _, step := range [][2]string{
		{"#more", kb.Enter}, {firstRow, kb.Enter}, {".blocks > :last-child", kb.Enter}, {"[data-block]", kb.Enter},
		{"#unpick", kb.Enter}, {"#moment :checked", kb.ArrowLeft + kb.ArrowLeft}, {"#map", "nn"},
		{"#picked .copy", kb.Enter}, {"#zoom-out", kb.Enter},
	} {
		p.press(step[0], step[1])
		assert.True(t, p.focusIsVisible(), "after a key on %s", step[0])
	}

	p.press("#finding button", "")
	for stops := 0; p.count("#picked .copy:focus") == 0; stops++ {
		require.Less(t, stops, 40)
		p.do(chromedp.KeyEvent(kb.Tab))
		require.True(t, p.focusIsVisible(), eval[string](p, "document.activeElement.cloneNode().outerHTML"))
	}
}
