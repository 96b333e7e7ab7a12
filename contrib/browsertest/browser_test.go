package browsertest

import (
	"context"
	"flag"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/trace"
)

// patience only turns a hang into a failure. No test depends on how long anything takes.
const patience = 4 * time.Minute

// plainHost is a name that the browser maps to this machine. Unlike localhost, it does not count as a secure origin.
const plainHost = "report.test"

var screenshots = flag.String("screenshots", "", "save pictures of the page in this `folder`")

// browser is shared by the tests, and so is its one tab, since a new one costs more than most tests.
// It is nil if there is no Chromium.
var browser context.Context

func TestMain(m *testing.M) {
	path, err := exec.LookPath("chromium")
	if err != nil {
		m.Run()
		return
	}
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.StartTimeout(patience),
		chromedp.DisableGPU, chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("disable-smooth-scrolling", true), chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP "+plainHost+" 127.0.0.1"),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0)) // Chromium does not start as root with its sandbox
	process, kill := chromedp.NewExecAllocator(context.Background(), options...)
	defer kill()
	var quit context.CancelFunc
	browser, quit = chromedp.NewContext(process)
	defer quit()
	m.Run()
}

// A tab shows one report. Each action returns once the page has drawn its outcome.
type tab struct {
	*testing.T
	ctx context.Context
}

// open shows the report on a trace, from a file.
func open(t *testing.T, tr *trace.Trace, comparisons ...trace.Comparison) tab {
	return openFile(t, writeReport(t, tr, trace.ReportOptions{Comparisons: comparisons}))
}

func writeReport(t *testing.T, tr *trace.Trace, opts trace.ReportOptions) (path string) {
	path = filepath.Join(t.TempDir(), "report.html")
	file, err := os.Create(path)
	require.NoError(t, err)
	require.NoError(t, tr.WriteReport(t.Context(), file, opts))
	require.NoError(t, file.Close())
	return path
}

func openFile(t *testing.T, path string) tab {
	return visit(t, (&url.URL{Scheme: "file", Path: filepath.ToSlash(path)}).String())
}

// visit shows a page, and fails the test at its end if the page has logged anything or asked for another file.
func visit(t *testing.T, address string) tab {
	if browser == nil {
		t.Skip("chromium is not on PATH")
	}
	require.NoError(t, chromedp.Do(browser))
	ctx, cancel := context.WithTimeout(browser, patience)
	var mu sync.Mutex
	var logged, requested []string
	require.NoError(t, chromedp.Listen(ctx, func(event any) {
		mu.Lock()
		defer mu.Unlock()
		switch e := event.(type) {
		case *runtime.EventConsoleAPICalled:
			logged = append(logged, fmt.Sprint("console.", e.Type))
		case *runtime.EventExceptionThrown:
			logged = append(logged, e.ExceptionDetails.Exception.Description)
		case *log.EventEntryAdded:
			if e.Entry.Level == "error" { // warnings include those about a slow machine
				logged = append(logged, e.Entry.Text)
			}
		case *network.EventRequestWillBeSent:
			if !strings.HasPrefix(e.Request.URL, "data:") {
				requested = append(requested, e.Request.URL)
			}
		}
	}))
	t.Cleanup(func() {
		cancel()
		mu.Lock()
		defer mu.Unlock()
		assert.Empty(t, logged)
		assert.Equal(t, []string{address}, requested, "only the page itself")
	})
	p := tab{t, ctx}
	p.prefer("light")
	p.do(chromedp.EmulateViewport(1366, 768), chromedp.Navigate(address))
	return p
}

func eval[T any](p tab, script string) T {
	p.Helper()
	value, err := chromedp.Run(p.ctx, chromedp.Evaluate[T](script, chromedp.EvalAwaitPromise))
	require.NoError(p, err, script)
	return value
}

func (p tab) do(actions ...chromedp.Action[chromedp.Void]) {
	p.Helper()
	require.NoError(p, chromedp.Do(p.ctx, actions...))
	eval[chromedp.Void](p, `(async () => {
		const frame = () => new Promise(requestAnimationFrame);
		do { await frame(); await frame(); } while (document.querySelector("[aria-busy=true]"));
	})()`)
}

func (p tab) prefer(scheme string) {
	_, err := chromedp.Call(p.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	require.NoError(p, err)
}

// text returns the words that an element shows; none if it is hidden.
func (p tab) text(selector string) string {
	script := `(e => e.checkVisibility() ? e.innerText : "")(document.querySelector(%q))`
	return strings.Join(strings.Fields(eval[string](p, fmt.Sprintf(script, selector))), " ")
}

func (p tab) click(selector string) {
	box := p.box(selector)
	p.do(chromedp.MouseClickXY(box.X+box.Width/2, box.Y+box.Height/2))
}

// onScreen reports whether all of an element is in the window, with nothing over its middle.
func (p tab) onScreen(selector string) bool {
	return eval[bool](p, fmt.Sprintf(`(e => {
		const box = e.getBoundingClientRect();
		const middle = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
		return box.top >= 0 && box.left >= 0 && box.bottom <= innerHeight + 1 && box.right <= innerWidth &&
			(e.contains(middle) || e.labels?.[0]?.contains(middle) === true);
	})(document.querySelector(%q))`, selector))
}

func (p tab) count(selector string) int {
	return eval[int](p, fmt.Sprintf("document.querySelectorAll(%q).length", selector))
}

// search replaces the text of the search box by typing.
func (p tab) search(text string) {
	eval[chromedp.Void](p, `(e => (e.focus(), e.select()))(document.querySelector("#search"))`)
	p.do(chromedp.KeyEvent("\b" + text))
}

// wheel turns the wheel at a point, and reports whether the page kept the browser from scrolling.
func (p tab) wheel(x, y, pixels float64, modifier chromedp.Modifier) (taken bool) {
	eval[chromedp.Void](p, `void (window.wheelTaken = new Promise((resolve) =>
		addEventListener("wheel", (event) => resolve(event.defaultPrevented), { once: true })))`)
	_, err := chromedp.Call(p.ctx, input.DispatchMouseEvent, input.DispatchMouseEventParams{
		Type: "mouseWheel", X: x, Y: y, DeltaX: 1, DeltaY: pixels, Modifiers: int64(modifier),
	})
	require.NoError(p, err)
	defer p.do()
	return eval[bool](p, "wheelTaken")
}

// clipboard pastes as a user would, and returns what came.
func (p tab) clipboard() string {
	eval[chromedp.Void](p, `document.querySelector("#search").focus({ preventScroll: true });
		void (window.pasted = new Promise((resolve) => addEventListener("paste", (event) => {
			event.preventDefault();
			resolve(event.clipboardData.getData("text/plain"));
		}, { once: true })))`)
	_, err := chromedp.Call(p.ctx, input.DispatchKeyEvent, input.DispatchKeyEventParams{
		Type: "keyDown", Commands: []string{"paste"},
	})
	require.NoError(p, err)
	return eval[string](p, "pasted")
}

// screenshot saves a picture of the window, if pictures were asked for.
func (p tab) screenshot(name string) {
	if *screenshots == "" {
		return
	}
	picture, err := chromedp.Run(p.ctx, chromedp.CaptureScreenshot())
	require.NoError(p, err)
	require.NoError(p, os.WriteFile(filepath.Join(*screenshots, name+".png"), picture, 0o600))
}

func (p tab) press(chart, keys string) {
	eval[chromedp.Void](p, fmt.Sprintf("document.querySelector(%q).focus()", chart))
	p.do(chromedp.KeyEvent(keys))
}

type box struct {
	X      float64 `json:"x"`
	Y      float64 `json:"y"`
	Width  float64 `json:"width"`
	Height float64 `json:"height"`
}

func (p tab) box(selector string) box {
	return eval[box](p, fmt.Sprintf(
		`(e => (e.scrollIntoView({block: "nearest"}), e.getBoundingClientRect().toJSON()))(document.querySelector(%q))`,
		selector))
}

// at returns the point that lies so far across a chart, and so far up.
func (p tab) at(chart string, across, up float64) (x, y float64) {
	box := p.box(chart)
	return box.X + across*box.Width, box.Y + (1-up)*box.Height
}

// hover returns the tip that a point of a chart shows.
func (p tab) hover(chart string, across, up float64) string {
	x, y := p.at(chart, across, up)
	p.do(chromedp.MouseEvent("mouseMoved", x, y))
	return p.text("#tip")
}

// colour returns the red, green and blue at a point of the map.
func (p tab) colour(across, up float64) [3]int {
	return eval[[3]int](p, fmt.Sprintf(`(map => {
		const pen = new OffscreenCanvas(1, 1).getContext("2d");
		pen.drawImage(map, -Math.round(%v * map.width), -Math.round(%v * map.height));
		return [...pen.getImageData(0, 0, 1, 1).data.slice(0, 3)];
	})(document.querySelector("#map canvas"))`, across, 1-up))
}

// looked returns how many blocks the map looked at to draw its picture.
func (p tab) looked() int {
	return eval[int](p, `Number(document.querySelector("#map").dataset.looked)`)
}
