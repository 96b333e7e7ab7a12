package adapt_test

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
)

func TestCounterCountsItsOwnShare(t *testing.T) {
	r, s := obsDevice(t)
	obsTake(t, r, 5000, s)
	c := adapt.Count(r)
	obsTake(t, c, 0, s)
	p, _ := obsTake(t, c, 100, s)
	_, free := obsTake(t, c, 200, s)
	free()
	require.Error(t, c.Deallocate(p, mr.Layout{Size: 1}, s))
	for _, size := range []int{-1, 1 << 50} {
		_, err := c.Allocate(mr.Layout{Size: size}, s)
		require.Error(t, err)
	}

	stats := c.Stats()
	assert.Equal(t, mr.Gauge{Current: 100, Peak: 300, Added: 300, Removed: 200}, stats.Live)
	assert.Equal(t, mr.Gauge{Current: 1, Peak: 2, Added: 2, Removed: 1}, stats.Blocks)
	assert.Equal(t, 1, stats.Failures)
	assert.Equal(t, 5100, stats.Reserved.Current, "the upstream's figures show through")
	mr.ResetStats(c, mr.Peaks|mr.Totals)
	assert.Equal(t, mr.Gauge{Current: 100, Peak: 100}, c.Stats().Live)
}

func TestMeasurementsNest(t *testing.T) {
	c := adapt.Count(obsInstant{})
	_, freeOld := obsTake(t, c, 1000, nil)
	outer := c.Measure()
	obsTake(t, c, 100, nil)
	inner := c.Measure()
	_, free := obsTake(t, c, 30, nil)
	free()
	assert.Equal(t, mr.Gauge{Peak: 30, Added: 30, Removed: 30}, inner().Live)
	freeOld()
	assert.Equal(t, mr.Gauge{Current: -900, Peak: 130, Added: 130, Removed: 1030}, outer().Live)
	assert.Equal(t, 30, inner().Live.Removed, "it has stopped")
	assert.Equal(t, 1130, c.Stats().Live.Peak)
}

func TestCounterDoesNotCountAReusedBlockTwice(t *testing.T) {
	unblock := make(chan struct{})
	upstream := obsOneAddress{make(chan device.Ptr, 1), func() { <-unblock }}
	upstream.available <- 0x1000
	c := adapt.Count(upstream)
	_, freeFirst := obsTake(t, c, 100, nil)
	var group sync.WaitGroup
	group.Go(freeFirst)
	obsTake(t, c, 100, nil)
	close(unblock)
	group.Wait()
	assert.Equal(t, 100, c.Stats().Live.Peak)
}
