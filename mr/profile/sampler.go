package profile

// The sampler picks the allocations of a profile, and recognises their frees, with one atomic operation each.

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// The countdown's low bits count allocations. When they wrap the rate is reviewed, to recover from a burst.
	countBits = 9
	countMask = 1<<countBits - 1

	// With a thousand live samples, under 2% of frees are looked up in vain, and the marks fit a first-level cache.
	markBits = 16
)

// A sampler picks allocations with a chance that grows with their size. The zero sampler is ready to use.
type sampler struct {
	// rate is the mean number of bytes between samples. One picks everything; zero or less follows the load.
	rate int

	countdown atomic.Int64                      // bytes to the next sample, above the count
	marks     [1 << markBits / 64]atomic.Uint64 // a bit for the address of each live sample

	mu      sync.Mutex // guards the fields below, and orders changes to marks
	marked  map[uint64]int
	debt    time.Duration
	charged time.Duration        // when the debt was last brought up to date
	clock   func() time.Duration // nil for the real one
}

// A tick is the countdown as one allocation left it.
type tick int64

// count counts an allocation. If its tick is due, the caller asks [sampler.picks].
func (s *sampler) count(size int) tick { return tick(s.countdown.Add(step(size))) }

// step takes size from the bytes, and 1 from the count.
func step(size int) int64 { return ^(int64(size) << countBits) }

// due reports whether the allocation may be picked.
func (t tick) due() bool { return t <= 0 || t&countMask == 0 }

// picks decides on an allocation that is due. If it is picked, the caller calls [sampler.take].
// The verdict rests on the tick, since other goroutines may have moved the countdown since.
func (s *sampler) picks(t tick, size int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if before := int64(t) - step(size); before <= 0 { // it was spent, or never drawn: this allocation gets its own
		t = tick(s.draw() + step(size))
	}
	if t > 0 {
		s.charge(0)
	}
	s.countdown.Store(s.draw())
	return t <= 0
}

func markOf(addr uintptr) uint64 { return uint64(addr) * 0x9E3779B97F4A7C15 >> (64 - markBits) }

// isMarked reports whether addr may be that of a live sample.
func (s *sampler) isMarked(addr uintptr) bool {
	mark := markOf(addr)
	return s.marks[mark/64].Load()&(1<<(mark%64)) != 0
}

// setMark adds 1 or -1 to the live samples at addr.
func (s *sampler) setMark(addr uintptr, change int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.marked == nil {
		s.marked = map[uint64]int{}
	}
	mark := markOf(addr)
	if s.marked[mark] += change; s.marked[mark] > 0 {
		s.marks[mark/64].Or(1 << (mark % 64))
		return
	}
	delete(s.marked, mark)
	s.marks[mark/64].And(^(1 << (mark % 64)))
}
