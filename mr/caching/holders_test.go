package caching_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

type devicePtr = device.Ptr

func (r rig) figuresOfRefusal(t *testing.T, size int) *mr.OutOfMemoryError {
	t.Helper()
	refusal, ok := errors.AsType[*mr.OutOfMemoryError](r.refusal(size))
	require.True(t, ok)
	return refusal
}

func TestARefusalNamesThePrivatePoolsAndTheirGraphs(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{Capacity: 1024 * mib, FreeWaits: true}, caching.Options{Backing: backing})
		private := r.captureScratch(t, 700*mib)
		want := fmt.Sprintf(`7\d\d MiB in private pool %d \(1 graph\(s\), 0 B in use\)`, private.Number())
		assert.Regexp(t, want, r.refusal(500*mib))
		assert.Len(t, r.figuresOfRefusal(t, 500*mib).PrivatePools, 1)

		_, err := private.Allocate(mr.Layout{Size: 800 * mib}, nil)
		assert.Regexp(t, want, err, "the private pool's own refusal")
		assert.NotContains(t, err.Error(), "outside")
		r.SetCaching(false)
		assert.Regexp(t, want, r.refusal(500*mib), "with the cache off")
		r.SetCaching(true)
		require.NoError(t, r.SetMemoryFraction(0.75))
		assert.Regexp(t, "memory fraction.*"+want, r.refusal(200*mib))
	})
}

func TestARefusalSumsUpAllButTheLargestPrivatePools(t *testing.T) {
	r := newRig(t, smallDevice, caching.Options{Backing: caching.Chunks})
	for size := 2 * mib; size <= 10*mib; size += 2 * mib {
		r.captureScratch(t, size)
	}
	assert.Regexp(t, `10 MiB in private.*8 MiB in private.*6 MiB in private.*, 6 MiB in other private pools`,
		r.refusal(60*mib))
}

func TestARefusalNamesWhatAnOpenGraphHolds(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, smallDevice, caching.Options{Backing: backing})
		r.freeInCapture(t, 20*mib)
		assert.ErrorContains(t, r.refusal(50*mib), "20 MiB freed but held for open graphs")

		// The free of this one is put off above the pool.
		p, free := take(t, r.allocator, 10*mib, r.s)
		other := mrtest.Stream(t, r.Device())
		graph, err := other.Capture(func() error { return r.UseOn(p, other) })
		require.NoError(t, err)
		defer graph.Close()
		free()
		assert.Equal(t, 30*mib, r.figuresOfRefusal(t, 50*mib).ForGraphs)
	})
}

func TestARefusalNamesWhatExportsAndOtherStreamsHold(t *testing.T) {
	eachBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, smallDevice, caching.Options{Backing: backing, Device: pool.Options{Shareable: true}})
		p, free := take(t, r.allocator, 20*mib, r.s)
		_, end, err := mr.Export(r.allocator, p)
		require.NoError(t, err)
		defer end()
		other := mrtest.Stream(t, r.Device())
		_, freeOther := take(t, r.allocator, 10*mib, other)
		defer r.gpu.Hold(other.Handle())()
		free()
		freeOther()
		assert.Regexp(t, `20 MiB freed but held for exports, 1\d MiB cached for other streams`, r.refusal(50*mib))
	})
}

func TestARefusalByTheDeviceSaysWhatOthersHold(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, smallDevice, caching.Options{Backing: backing})
		neighbour, err := mr.Make[byte](device.New(r.Device()), 30*mib, nil)
		require.NoError(t, err)
		defer neighbour.Free()
		const want = "30 MiB of the device held outside this allocator"
		assert.ErrorContains(t, r.refusal(40*mib), want)
		take(t, r.allocator, 10*mib, r.s)
		r.SetCaching(false)
		take(t, r.allocator, 4*mib, r.s)
		assert.ErrorContains(t, r.refusal(40*mib), want)
		r.SetCaching(true)
		assert.ErrorContains(t, r.refusal(40*mib), want)
		assert.Equal(t, 14*mib, r.figuresOfRefusal(t, 40*mib).Live)

		require.NoError(t, r.SetMemoryFraction(0.25))
		assert.Zero(t, r.figuresOfRefusal(t, 10*mib).Outside, "others are not to blame")
	})
}
