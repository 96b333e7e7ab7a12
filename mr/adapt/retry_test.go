package adapt_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
)

func TestRetrySucceedsOnceTheCallbackHasFreed(t *testing.T) {
	r, s := obsDevice(t)
	limited := adapt.Limit(r, 4096)
	_, evict := obsTake(t, limited, 4096, s)
	obsTake(t, adapt.Retry(limited, 1, func(refusal *mr.OutOfMemoryError) bool {
		assert.Equal(t, 1024, refusal.Requested)
		evict()
		return true
	}), 1024, s)
}

// obsRefusing fails every allocation with one error.
type obsRefusing struct {
	obsInstant
	err error
}

func (r obsRefusing) Allocate(mr.Layout, *mr.Stream) (device.Ptr, error) { return 0, r.err }

func TestRetryIsBounded(t *testing.T) {
	for name, c := range map[string]struct {
		err         error
		again       bool
		tries, want int
	}{
		"lying callback": {mr.ErrOutOfMemory, true, 5, 5},
		"giving up":      {mr.ErrOutOfMemory, false, 5, 1},
		"no tries":       {mr.ErrOutOfMemory, true, -1, 0},
		"another error":  {mr.ErrDeviceLost, true, 5, 0},
	} {
		calls := 0
		r := adapt.Retry(obsRefusing{err: c.err}, c.tries, func(*mr.OutOfMemoryError) bool { calls++; return c.again })
		_, err := r.Allocate(mr.Layout{Size: 1}, nil)
		assert.Equal(t, c.err, err, name)
		assert.Equal(t, c.want, calls, name)
	}
	_, err := adapt.Retry(obsRefusing{err: mr.ErrOutOfMemory}, 1, nil).Allocate(mr.Layout{Size: 1}, nil)
	assert.ErrorIs(t, err, mr.ErrOutOfMemory)
}

func TestInjectFailsTheChosenCallsAndLosesNothing(t *testing.T) {
	upstream, s := obsDevice(t)
	r := adapt.Inject(upstream, adapt.Faults{
		Allocate:   func(call int, _ mr.Layout) error { return map[int]error{2: mr.ErrOutOfMemory}[call] },
		Deallocate: func(call int, _ mr.Layout) error { return map[int]error{1: mr.ErrDeviceLost}[call] },
	})
	obsTake(t, r, 0, s)
	p, _ := obsTake(t, r, 10, s)
	_, err := r.Allocate(mr.Layout{Size: 20}, s)
	refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
	require.True(t, ok)
	assert.Equal(t, 20, refusal.Requested)
	obsTake(t, r, 30, s)
	assert.ErrorIs(t, r.Deallocate(p, mr.Layout{Size: 10}, s), mr.ErrDeviceLost)
	stats, _ := mr.StatsOf(r)
	assert.Equal(t, 40, stats.Live.Current)
}
