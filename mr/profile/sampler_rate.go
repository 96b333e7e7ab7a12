package profile

// GPU blocks are so large that sampling by bytes at a useful rate takes nearly all of them. That is right for most
// programs, which allocate seldom, and ruinous for a tight loop on a pool. So by default the rate follows the load:
// each sample runs up a debt of time, and a debt beyond the allowance thins the samples until they come at a fixed
// pace. A sample is weighted by the chance that it had when it was taken, so the estimates stay unbiased.

import (
	"math"
	"math/rand/v2"
	"time"
)

const (
	finestRate = 512 << 10 // bytes, as for Go's heap
	// coarsestRate keeps the countdown from overflowing.
	coarsestRate = 1 << 46

	// A sample and its free cost about 3 µs, so this pace takes under 1% of a processor.
	pace = 500 * time.Microsecond
	// The first samples of a burst are free, so that a model's weights are all seen.
	allowance = 256 * pace
	// Each further debt of this much halves the chance of a sample.
	halving = 4 * pace
)

var started = time.Now()

// currentRate returns the mean bytes between samples. The caller holds mu.
func (s *sampler) currentRate() float64 {
	if s.rate > 0 {
		return min(float64(s.rate), coarsestRate)
	}
	return min(finestRate*math.Exp2(float64(max(s.debt-allowance, 0))/float64(halving)), coarsestRate)
}

// charge pays the debt off by the time that has passed, and adds cost to it. The caller holds mu.
func (s *sampler) charge(cost time.Duration) {
	now := time.Since(started)
	if s.clock != nil {
		now = s.clock()
	}
	s.debt, s.charged = max(s.debt-(now-s.charged), 0)+cost, now
}

// draw returns a countdown at the current rate. Its distribution has no memory, so drawing again at any time is fair.
func (s *sampler) draw() int64 {
	if s.rate == 1 {
		return 1
	}
	return int64(min(rand.ExpFloat64(), 100)*s.currentRate())<<countBits | countMask
}

// take accounts for a picked block, and returns how many blocks it stands for. Rounding at random keeps that unbiased.
func (s *sampler) take(size int) int64 {
	if s.rate == 1 {
		return 1
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	whole, fraction := math.Modf(-1 / math.Expm1(-float64(max(size, 1))/s.currentRate()))
	s.charge(pace)
	s.countdown.Store(s.draw())
	return int64(whole) + int64(fraction+rand.Float64())
}
