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
	return e.sleep.isAsleep() || slices.ContainsFunc(e.followed, (*sleepState).isAsleep)
}

// followSleepAt makes the pool follow the paged pool in which its new chunk lies, if there is one.
func (e *engine) followSleepAt(addr int) {
	s := sleepStateAt(e.dev, addr)
	if s == nil || e.closed || slices.Contains(e.followed, s) {
		return
	}
	e.followed = append(e.followed, s)
	clear(e.fastCaches[:]) // in case it has just fallen asleep
	s.mu.Lock()
	defer s.mu.Unlock()
	s.followers = append(s.followers, e)
}

// stopFollowing is called as the pool closes.
func (e *engine) stopFollowing() {
	for _, s := range e.followed {
		s.mu.Lock()
		s.followers = slices.DeleteFunc(s.followers, func(other *engine) bool { return other == e })
		s.mu.Unlock()
	}
	e.followed = nil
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
