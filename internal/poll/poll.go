// Package poll has the one loop that waits for a device, and the timer that looks for idle memory.
//
// A driver's own waits cannot be cancelled, so the loop asks again and again. It aims to notice the end of work within
// a tenth of the time waited, or 50 µs. A pause takes a sixteenth of that time, and the rest is for the system, which
// wakes a sleeper late. Early in a wait even the best sleep is too coarse, so a few callers at a time spin.
package poll

import (
	"context"
	"reflect"
	"runtime"
	"slices"
	"sync/atomic"
	"time"
)

const (
	pauseShare                  = 16
	shortestPause, longestPause = 25 * time.Microsecond, 10 * time.Millisecond
	// coresPerSpinner leaves most cores to the program, however many of its goroutines wait.
	coresPerSpinner = 4
	// A crowd of young waits would fill a core with polls, and all be late. So each lengthens the others' pauses, up to
	// crowdedPause. A wait whose own pause is that long no longer counts.
	pausePerWaiter, crowdedPause = 3 * time.Microsecond, time.Millisecond
)

// A Signal is closed when it is worth asking again. A nil Signal stands for something that must be polled.
type Signal = <-chan struct{}

// Until calls done until that reports true or fails, or ctx ends. Between calls it waits for one of the signals, which
// should be few, and only for a short pause if one of them is nil, or if signals itself is.
func Until(ctx context.Context, done func() (bool, error), signals func() []Signal) error {
	var pace pacer
	defer pace.rest()
	for {
		if finished, err := done(); finished || err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		wakers := []Signal{nil}
		if signals != nil {
			wakers = signals()
		}
		if !slices.Contains(wakers, nil) {
			pace.rest()
			await(ctx, nil, wakers)
		} else if pause := pace.next(time.Now()); pause == 0 {
			runtime.Gosched()
		} else {
			await(ctx, after(pause), wakers)
		}
	}
}

// A pacer is the schedule of one wait.
type pacer struct {
	start           time.Time
	spinning, young bool // it counts among the spinners, and in the crowd
}

var spinners, crowd atomic.Int32

// next returns the pause before the next poll, which is 0 while the caller may spin.
func (p *pacer) next(now time.Time) time.Duration {
	if p.start.IsZero() {
		p.start = now
	}
	waited := now.Sub(p.start)
	pause := min(max(waited/pauseShare, shortestPause), longestPause)
	if isFake(now) {
		return pause
	}
	if waited < spinFor && (p.spinning || p.startSpinning()) {
		return 0
	}
	count(&spinners, &p.spinning, false)
	count(&crowd, &p.young, pause < crowdedPause)
	return max(pause, min(time.Duration(crowd.Load())*pausePerWaiter, crowdedPause))
}

// cores is read once, since asking takes the scheduler's lock.
var cores = runtime.GOMAXPROCS(0)

func (p *pacer) startSpinning() bool {
	n := spinners.Load()
	p.spinning = int(n) < max(1, cores/coresPerSpinner) && spinners.CompareAndSwap(n, n+1)
	return p.spinning
}

// rest is for a wait that ends, or stops polling.
func (p *pacer) rest() {
	count(&spinners, &p.spinning, false)
	count(&crowd, &p.young, false)
}

// count sets a flag, and keeps the total of such flags in step.
func count(total *atomic.Int32, flag *bool, value bool) {
	if value && !*flag {
		total.Add(1)
	} else if !value && *flag {
		total.Add(-1)
	}
	*flag = value
}

// isFake reports whether a time is from the clock of package testing/synctest, which has no monotonic reading. That
// clock stands still while a goroutine spins, and its timers are exact.
func isFake(now time.Time) bool {
	return now == now.Round(0) //nolint:staticcheck // Equal would ignore the monotonic reading
}

// await blocks until ctx ends, the pause is over, or a signal is closed.
func await(ctx context.Context, pause <-chan time.Time, signals []Signal) {
	var few [4]Signal
	if copy(few[:], signals) == len(signals) {
		select {
		case <-ctx.Done():
		case <-pause:
		case <-few[0]:
		case <-few[1]:
		case <-few[2]:
		case <-few[3]:
		}
		return
	}
	cases := []reflect.SelectCase{receive(ctx.Done()), receive(pause)}
	for _, signal := range signals {
		cases = append(cases, receive(signal))
	}
	reflect.Select(cases)
}

func receive[T any](c <-chan T) reflect.SelectCase {
	return reflect.SelectCase{Dir: reflect.SelectRecv, Chan: reflect.ValueOf(c)}
}
