// Package spin is a lock for sections that last nanoseconds.
//
// A sync.Mutex costs two atomic read-modify-write instructions, which is most of a pool's time. This lock costs one,
// since it keeps no list of waiters for Unlock to look at. Waiters look again instead: first after yielding the
// processor, then after ever longer naps, so the rare long section does not keep the other processors busy.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	yields     = 16 // enough to outlast a short section whose holder is running
	longestNap = 256 * time.Microsecond
)

// A Mutex is a mutual exclusion lock that is not fair. The zero Mutex is unlocked.
type Mutex struct {
	held uint32
}

// Lock takes the lock.
func (m *Mutex) Lock() {
	if atomic.SwapUint32(&m.held, 1) != 0 {
		m.wait()
	}
}

func (m *Mutex) wait() {
	nap := time.Microsecond
	for try := 0; atomic.LoadUint32(&m.held) != 0 || atomic.SwapUint32(&m.held, 1) != 0; try++ {
		if try < yields {
			runtime.Gosched()
			continue
		}
		time.Sleep(nap)
		nap = min(2*nap, longestNap)
	}
}
