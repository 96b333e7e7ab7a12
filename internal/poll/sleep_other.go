//go:build !linux

package poll

import (
	"runtime"
	"time"
)

// spinFor is how long it takes until a wait can afford a late timer. The runtime gives macOS its timeouts in
// nanoseconds, and the timers that it uses on Windows are good to about half a millisecond.
var spinFor = func() time.Duration {
	if runtime.GOOS == "windows" {
		return 10 * time.Millisecond
	}
	return 2 * time.Millisecond
}()

func after(pause time.Duration) <-chan time.Time { return time.After(pause) }
