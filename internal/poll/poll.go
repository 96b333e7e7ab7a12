// Package poll is the one loop that waits for a device.
//
// A driver's own waits cannot be cancelled, so the loop asks again and again: briefly at full speed, as most kernels
// are short, and then with pauses of an eighth of the time waited so far, which bounds the delay that polling adds.
package poll

import (
	"context"
	"reflect"
	"runtime"
	"slices"
	"time"
)

const (
	eagerPolling = 100 * time.Microsecond
	// eagerPolls ends the eager phase where the clock stands still, as in package testing/synctest.
	eagerPolls   = 1000
	longestPause = 10 * time.Millisecond
	// mostSignals keeps a select cheap. Signals beyond it are polled for.
	mostSignals = 1024
)

// A Signal is closed when it is worth asking again. A nil Signal stands for something that must be polled.
type Signal = <-chan struct{}

// Until calls done until that reports true or fails, or ctx ends. Between calls it waits for one of the signals, and
// only for a short pause if one of them is nil, or if signals itself is.
func Until(ctx context.Context, done func() (bool, error), signals func() []Signal) error {
	for start, polls := time.Now(), 0; ; polls++ {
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
		var pause <-chan time.Time
		if waited := time.Since(start); len(wakers) > mostSignals || slices.Contains(wakers, nil) {
			if waited < eagerPolling && polls < eagerPolls {
				runtime.Gosched()
				continue
			}
			pause = time.After(min(max(waited, eagerPolling)/8, longestPause))
		}
		cases := []reflect.SelectCase{receive(ctx.Done()), receive(pause)}
		for _, signal := range wakers[:min(len(wakers), mostSignals)] {
			cases = append(cases, receive(signal))
		}
		reflect.Select(cases)
	}
}

func receive[T any](c <-chan T) reflect.SelectCase {
	return reflect.SelectCase{Dir: reflect.SelectRecv, Chan: reflect.ValueOf(c)}
}
