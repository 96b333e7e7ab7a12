package poll

// An idle Go program sleeps in epoll_wait, whose timeout is in whole milliseconds, so its timers are up to that late.
// A timerfd wakes it on time. The process has one, set for the earliest pause, and one goroutine that reads it while
// anyone pauses. No thread is blocked, however many callers wait.

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpumr/gpumr/internal/minheap"
)

const (
	// spinFor is how long it takes until a wait can afford the tens of microseconds in which an idle core wakes up.
	spinFor = 800 * time.Microsecond
	// From coarsePause on, a wait can afford a timer that is a millisecond late.
	coarsePause = 2 * time.Millisecond
)

// after is [time.After] for a pause that must end on time.
func after(pause time.Duration) <-chan time.Time {
	// The timer serves a busy program, which looks at its timers more often than at its files.
	timer := time.NewTimer(pause)
	if now := time.Now(); pause < coarsePause && !isFake(now) {
		processAlarm.fire(timer, now.Add(pause))
	}
	return timer.C
}

type alarm struct {
	mu      sync.Mutex // guards the fields below
	file    *os.File   // nil until it is needed
	fd      int        // of file
	epoch   time.Time
	timers  minheap.Heap[*time.Timer] // by nanoseconds since epoch
	reading bool
}

var processAlarm alarm

// fire has a timer expire at a time. If the system refuses a timerfd, the timer is merely late.
func (a *alarm) fire(timer *time.Timer, at time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.file == nil {
		fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
		if err != nil {
			return
		}
		a.file, a.fd, a.epoch = os.NewFile(uintptr(fd), "timerfd"), fd, at
	}
	entry := &minheap.Entry[*time.Timer]{Value: timer}
	a.timers.Set(entry, int(at.Sub(a.epoch)))
	if a.timers.Min() == entry && !a.set() {
		a.timers.Remove(entry)
	} else if !a.reading {
		a.reading = true
		go a.read()
	}
}

// set sets the timerfd for the earliest timer, and reports whether it could. The caller holds mu.
func (a *alarm) set() bool {
	left := time.Duration(a.timers.Min().Key()) - time.Since(a.epoch)
	once := unix.ItimerSpec{Value: unix.NsecToTimespec(max(int64(left), 1))} // 0 would switch it off
	return unix.TimerfdSettime(a.fd, 0, &once, nil) == nil
}

// read fires the timers as they fall due, until none is left.
func (a *alarm) read() {
	var expirations [8]byte
	for reading := true; reading; {
		_, err := a.file.Read(expirations[:])
		a.mu.Lock()
		now := int(time.Since(a.epoch))
		for next := a.timers.Min(); next != nil; next = a.timers.Min() {
			if next.Key() > now && err == nil && a.set() {
				break
			}
			a.timers.Remove(next)
			if next.Key() <= now { // the others, after a failure, expire by themselves
				next.Value.Reset(0)
			}
		}
		a.reading = a.timers.Min() != nil
		reading = a.reading
		a.mu.Unlock()
	}
}
