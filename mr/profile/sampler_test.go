package profile

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// run makes allocations a fixed time apart, and returns how many were picked and how many those stand for.
// The tests' tolerances are at least eight standard deviations.
func run(s *sampler, now *time.Duration, count, size int, gap time.Duration) (picked, estimate int64) {
	s.clock = func() time.Duration { return *now }
	for range count {
		*now += gap
		if tick := s.count(size); tick.due() && s.picks(tick, size) {
			picked, estimate = picked+1, estimate+s.take(size)
		}
	}
	return picked, estimate
}

func TestEstimatesAreUnbiasedAtAFixedRate(t *testing.T) {
	const count, rate = 400_000, 4096
	for _, size := range []int{200, rate, 3 * rate} {
		picked, estimate := run(&sampler{rate: rate}, new(time.Duration), count, size, 0)
		assert.Less(t, picked, int64(count))
		assert.InEpsilon(t, count, estimate, 0.07, "size %d", size)
	}
}

func TestRateOnePicksEverything(t *testing.T) {
	picked, estimate := run(&sampler{rate: 1}, new(time.Duration), 1000, 1, 0)
	assert.Equal(t, [2]int64{1000, 1000}, [2]int64{picked, estimate})
}

func TestTheFirstAllocationIsNoLikelierThanAnother(t *testing.T) {
	picked, _ := run(&sampler{rate: 1 << 45}, new(time.Duration), 1000, 1, 0)
	assert.Zero(t, picked)
}

func TestOverlappingCallsKeepTheirOwnVerdicts(t *testing.T) {
	const large = 1 << 50
	s := &sampler{rate: 1 << 42}
	run(s, new(time.Duration), 1, 1, 0)
	first, small, second := s.count(large), s.count(1), s.count(large)
	assert.False(t, s.picks(small, 1))
	assert.True(t, s.picks(second, large))
	assert.True(t, s.picks(first, large))
}

func TestTheRateFollowsTheLoad(t *testing.T) {
	const size, burst, gap = 32 << 20, 1_500_000, time.Microsecond
	var (
		s   sampler
		now time.Duration
	)
	picked, _ := run(&s, &now, 1000, size, time.Millisecond)
	assert.EqualValues(t, 1000, picked, "a calm program is seen whole")

	picked, estimate := run(&s, &now, burst, size, gap)
	assert.InDelta(t, int64((burst*gap+allowance)/pace), picked, 100)
	assert.InEpsilon(t, burst, estimate, 0.2)

	now += time.Second
	run(&s, &now, countMask+1, 1, time.Millisecond)
	picked, _ = run(&s, &now, 1000, size, time.Millisecond)
	assert.EqualValues(t, 1000, picked, "it recovers with no sample to prompt it")
}

func TestAMarkLastsWhileAnyAddressSharesIt(t *testing.T) {
	const first = 1 << 40
	second := uintptr(first + 256)
	for markOf(second) != markOf(first) {
		second += 256
	}
	var s sampler
	s.setMark(first, 1)
	s.setMark(second, 1)
	s.setMark(first, -1)
	assert.True(t, s.isMarked(second))
	assert.False(t, s.isMarked(second+256))
	s.setMark(second, -1)
	assert.False(t, s.isMarked(second))
	assert.Empty(t, s.marked)
}
