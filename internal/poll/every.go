package poll

import (
	"context"
	"time"
)

// Every calls f once a period, on a goroutine of its own. Calling stop ends that goroutine and waits for it, so the
// caller of stop must hold no lock that f takes.
func Every(period time.Duration, f func()) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for ticks := time.Tick(period); ctx.Err() == nil; {
			select {
			case <-ticks:
				f()
			case <-ctx.Done():
			}
		}
	}()
	return func() {
		cancel()
		<-done
	}
}
