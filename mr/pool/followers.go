package pool

// A pool or an arena whose memory lies in a paged pool hands out that pool's addresses, so it must refuse requests
// while that pool is asleep. It finds the pool by the address of a chunk, whatever layers lie between them.

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// A sleepState is what a paged pool shares with its followers.
type sleepState struct {
	asleep atomic.Bool // from the start of a sleep until the end of the wake

	mu        sync.Mutex // guards followers; taken after a follower's lock
	followers []*engine
}

// sleepStates has the state of each paged pool that has addresses.
var sleepStates sync.Map // *mr.Residency to *sleepState

func (s *sleepState) isAsleep() bool { return s != nil && s.asleep.Load() }

// sleepStateAt returns that of the paged pool which has an address, or nil.
func sleepStateAt(dev *mr.Device, addr int) *sleepState {
	found, _ := sleepStates.Load(dev.ResidencyOf(driver.Addr(addr)))
	s, _ := found.(*sleepState)
	return s
}

// asleep reports whether the pool is asleep, or one that it follows.
func (e *engine) asleep() bool {
	for s := range e.followed {
		if s.isAsleep() {
			return true
		}
	}
	return e.sleep.isAsleep()
}

// follow counts bytes that the pool has taken from a paged pool, or given back if they are negative. It follows that
// pool while it has any, and is open. A nil state stands for any other source.
func (e *engine) follow(s *sleepState, bytes int) {
	if s == nil || e.closed {
		return
	}
	if e.followed == nil {
		e.followed = map[*sleepState]int{}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if e.followed[s] == 0 {
		s.followers = append(s.followers, e)
		clear(e.fastCaches[:]) // in case it has just fallen asleep
	}
	if e.followed[s] += bytes; e.followed[s] == 0 {
		s.followers = slices.DeleteFunc(s.followers, func(other *engine) bool { return other == e })
		delete(e.followed, s)
	}
}

// stopFollowing is called just before the pool closes.
func (e *engine) stopFollowing() {
	for s, bytes := range e.followed {
		e.follow(s, -bytes)
	}
}

// eachFollower calls visit with the lock of each follower held in turn. The caller holds no lock.
func (s *sleepState) eachFollower(visit func(*engine)) {
	s.mu.Lock()
	followers := slices.Clone(s.followers)
	s.mu.Unlock()
	for _, e := range followers {
		e.mu.Lock()
		visit(e)
		e.mu.Unlock()
	}
}
