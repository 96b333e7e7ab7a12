package lifetime

// The property test draws a stack, applies random operations to it, and compares every byte that it reads with a model.
//
// Each seed runs in a synctest bubble. Between two operations every stream runs as far as its holds allow, and an
// operation that waits has holds released until it returns. So a seed fixes the order of events, and no call is left
// waiting for a hold. The bubble's clock is not real: it jumps ahead whenever every goroutine waits.

import (
	"flag"
	"fmt"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

const defaultOps = 80

var (
	firstSeed   = flag.Uint64("random.seed", 1, "the seed of the first stack; each further stack takes the next seed")
	stackCount  = flag.Int("random.stacks", defaultStacks, "how many stacks to draw")
	opsPerStack = flag.Int("random.ops", defaultOps, "how many operations to draw for each stack")
	maxFailures = flag.Int("random.failures", 3, "how many stacks may fail before the test stops")
)

// patience is far more than any step takes on the busiest machine. Only a test that hangs waits for so long.
const patience = time.Minute

// An operation reports whether it took effect. It does not if it finds nothing to work on, or is rightly refused.
type operation struct {
	name   string
	weight int
	run    func(*world) bool
}

var operations = []operation{
	{"make a buffer", 14, (*world).makeBuffer},
	{"allocate a block", 6, (*world).allocateBlock},
	{"fill", 8, (*world).fill},
	{"upload", 1, (*world).upload},
	{"queue a read", 14, (*world).queueRead},
	{"download", 3, (*world).download},
	{"free", 10, (*world).free},
	{"use a freed buffer", 2, (*world).useFreedBuffer},
	{"move", 3, (*world).move},
	{"make a growable buffer", 3, (*world).makeGrowable},
	{"resize", 6, (*world).resize},
	{"upload rows", 1, (*world).uploadRows},
	{"load", 1, (*world).load},
	{"sleep and wake", 3, (*world).sleepAndWake},
	{"squeeze", 1, (*world).squeeze},
	{"hold a stream", 7, (*world).holdStream},
	{"pause a graph", 2, (*world).pauseGraph},
	{"release", 3, (*world).releaseOne},
	{"capture", 5, (*world).capture},
	{"launch", 10, (*world).launch},
	{"close a graph", 2, (*world).closeRandomGraph},
	{"reset an arena", 3, (*world).resetArena},
	{"end a scope", 1, (*world).endScope},
	{"checkpoint", 3, (*world).checkpoint},
	{"restore", 2, (*world).restore},
	{"trim", 1, (*world).trim},
	{"export", 3, (*world).export},
	{"retain", 2, (*world).retain},
	{"end an export", 1, (*world).endRandomExport},
	{"declare the other device", 1, (*world).declareFarStream},
	{"lose the other device", 1, (*world).loseFarDevice},
}

func TestRandomStacksGiveTheRightBytesOrAnError(t *testing.T) {
	outside := startOutsider(t)
	effects, failures := map[string]int{}, 0
	for i := 0; i < *stackCount && failures < *maxFailures; i++ {
		seed := *firstSeed + uint64(i)
		if !t.Run(fmt.Sprint(seed), func(t *testing.T) { runSeed(t, seed, outside, effects) }) {
			failures++
		}
	}
	if failures > 0 || *stackCount < defaultStacks || *opsPerStack < defaultOps {
		return
	}
	// The model permits refusals, so this keeps a library that refuses everything from passing.
	for _, op := range operations {
		if canExport || op.name != "export" {
			assert.GreaterOrEqual(t, effects[op.name], *stackCount/50, "the times that %q took effect", op.name)
		}
	}
}

func runSeed(t *testing.T, seed uint64, outside outsider, effects map[string]int) {
	log := &journal{seed: seed}
	// A goroutine that spins, or waits for a mutex, stops the bubble's clock. Only a timer outside it can report that.
	watchdog := time.AfterFunc(patience, log.abort)
	defer watchdog.Stop()
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(log, outside)
		w.step(w.drawStack)
		for range *opsPerStack {
			op := w.drawOperation()
			w.step(func() {
				if op.run(w) {
					effects[op.name]++
				}
			})
		}
		w.finish()
		if log.failed() {
			t.Error(log.report())
		}
	})
}

func (w *world) drawOperation() operation {
	total := 0
	for _, op := range operations {
		total += op.weight
	}
	n, i := w.random.IntN(total), 0
	for ; n >= operations[i].weight; i++ {
		n -= operations[i].weight
	}
	return operations[i]
}

// step runs f, releases the oldest holds for as long as f waits, and then lets the streams run as far as they can.
// It does nothing once the seed has failed.
func (w *world) step(f func()) {
	if w.failed() {
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer w.recordPanic()
		f()
	}()
	for synctest.Wait(); !isClosed(done) && len(w.holds) > 0; synctest.Wait() {
		w.logf("  the call waits")
		w.release(0)
	}
	select {
	case <-done:
	case <-time.After(patience): // The bubble's clock gets here at once if nothing can go on.
		w.abort()
	}
	synctest.Wait()
	w.checkReports(false)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// finish reads and frees all that is left, and checks that every layer and the driver are then empty.
func (w *world) finish() {
	w.logf("finish")
	for len(w.graphs) > 0 && !w.failed() {
		w.step(func() { w.closeGraph(w.graphs[0]) })
	}
	for _, it := range w.items {
		w.step(func() { w.retire(it) })
	}
	for len(w.holds) > 0 {
		w.release(0)
		synctest.Wait()
	}
	w.step(w.closeLayers)
	w.step(w.closeDevices)

	// A seed that has failed leaves its memory alone, but must leave no goroutine behind.
	for _, it := range w.items {
		if it.export != nil {
			_ = it.export.Close()
		}
	}
	<-time.After(time.Second) // This advances the bubble's clock, so that a poller sees that it is no longer needed.
}

// An outsider runs functions outside the bubble. An export must start there: its goroutine waits on a socket, which the
// bubble would never count as idle.
type outsider struct {
	calls chan func()
	done  chan struct{}
}

const canExport = runtime.GOOS == "linux"

func startOutsider(t *testing.T) outsider {
	o := outsider{make(chan func()), make(chan struct{})}
	go func() {
		for f := range o.calls {
			f()
			o.done <- struct{}{}
		}
	}()
	t.Cleanup(func() { close(o.calls) })
	return o
}

func (o outsider) run(f func()) {
	o.calls <- f
	<-o.done
}
