package poll

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// The timers would take an hour by themselves.
func TestOneGoroutineFiresEveryTimerWhenItIsDue(t *testing.T) {
	var a alarm
	before, start := runtime.NumGoroutine(), time.Now()
	timers := make([]*time.Timer, 300)
	due := func(i int) time.Time { return start.Add(time.Duration(len(timers)-i) * 10 * time.Microsecond) }
	last := time.NewTimer(time.Hour)
	a.fire(last, start.Add(time.Hour))
	for i := range timers {
		timers[i] = time.NewTimer(time.Hour)
		a.fire(timers[i], due(i))
	}
	assert.LessOrEqual(t, runtime.NumGoroutine(), before+1)
	for i, timer := range timers {
		<-timer.C
		assert.False(t, time.Now().Before(due(i)))
	}

	assert.NoError(t, a.file.Close())
	for reading := true; reading; runtime.Gosched() {
		a.mu.Lock()
		reading = a.reading
		a.mu.Unlock()
	}
	select {
	case <-last.C:
		t.Error("a timer was fired early, where a failure should leave it to itself")
	default:
	}
}
