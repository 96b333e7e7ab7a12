package poll

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWorkIsNoticedWithinATenthOfItsLengthByFewPolls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for length := 10 * time.Microsecond; length < 10*time.Second; length += length / 7 {
			end, polls := time.Now().Add(length), 0
			require.NoError(t, Until(t.Context(), func() (bool, error) { polls++; return !time.Now().Before(end), nil }, nil))
			allowed := max(length/10, 50*time.Microsecond)
			require.LessOrEqual(t, time.Since(end), allowed*2/3, "a third is the system's; work of %v", length)
			require.LessOrEqual(t, polls, 120+int(length/longestPause), length)
		}
	})
}

func TestFewCallersSpinAndACrowdPollsLessOften(t *testing.T) {
	start, pacers, spinning := time.Now(), make([]pacer, 500), 0
	for i := range pacers {
		if pacers[i].next(start) == 0 {
			spinning++
		}
	}
	assert.Equal(t, max(1, cores/4), spinning)
	assert.Zero(t, pacers[0].next(start.Add(600*time.Microsecond)))
	assert.Positive(t, pacers[0].next(start.Add(spinFor)))
	assert.Zero(t, pacers[len(pacers)-1].next(start), "another takes its place")
	assert.Equal(t, crowdedPause, pacers[0].next(start.Add(spinFor)), "a crowd polls less often")
	for i := range pacers {
		assert.Equal(t, longestPause, pacers[i].next(start.Add(time.Second)))
	}
	assert.Zero(t, spinners.Load())
	alone := pacer{start: start}
	defer alone.rest()
	assert.Equal(t, spinFor/pauseShare, alone.next(start.Add(spinFor)), "long waits are no crowd")
}

func TestAWaitThatEndsEarlyLetsAnotherSpin(t *testing.T) {
	failure, polls := errors.New("failed on purpose"), 0
	err := Until(t.Context(), func() (bool, error) {
		if polls++; polls == 1 {
			return false, nil
		}
		assert.EqualValues(t, 1, spinners.Load())
		return false, failure
	}, nil)
	assert.ErrorIs(t, err, failure)
	assert.Zero(t, spinners.Load())
}

func TestSignalsTakeThePlaceOfPolls(t *testing.T) {
	for n := 1; n < 8; n++ {
		synctest.Test(t, func(t *testing.T) {
			signals, last := make([]Signal, n), make(chan struct{})
			for i := range signals {
				signals[i] = make(chan struct{})
			}
			signals[n-1] = last
			polls, start := 0, time.Now()
			second := func() (bool, error) { polls++; return polls == 2, nil }
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			assert.ErrorIs(t, Until(ctx, func() (bool, error) { return false, nil }, func() []Signal { return signals }),
				context.DeadlineExceeded)
			time.AfterFunc(time.Hour, func() { close(last) })
			assert.NoError(t, Until(t.Context(), second, func() []Signal { return signals }))
			assert.Equal(t, time.Minute+time.Hour, time.Since(start))
		})
	}
}
