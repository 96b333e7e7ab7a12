package adapt_test

import (
	"bytes"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/trace"
)

func obsLoadWeights(t *testing.T, r obsResource, layers int) {
	for range layers {
		buf, err := mr.Make[float32](r, 1024, nil)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, buf.Free()) })
	}
}

func TestTrackerNamesWhoHoldsWhat(t *testing.T) {
	r, s := obsDevice(t)
	var tracker adapt.Tracker
	o := adapt.Observe(r, &tracker)
	assert.NoError(t, tracker.Leaks())
	obsTake(t, o.Label("cache"), 100, s)
	obsLoadWeights(t, o, 3)
	_, free := obsTake(t, o, 1<<20, s)
	free()

	holders := tracker.Holders()
	require.Len(t, holders, 2)
	assert.Regexp(t, `^github.*\.obsLoadWeights \(.*tracker_test.go:\d+\)$`, holders[0].Name)
	assert.Equal(t, [2]int{3 * 4096, 3}, [2]int{holders[0].Bytes, holders[0].Blocks})
	assert.Regexp(t, `^cache: .*obsTake`, holders[1].Name)
	assert.Len(t, tracker.Live(), 4)
	assert.ErrorContains(t, tracker.Leaks(), "leaked 12 KiB in 3 block(s)")
}

func TestTrackerIsRightAfterAFailedFree(t *testing.T) {
	r, s := obsDevice(t)
	var tracker adapt.Tracker
	o := adapt.Observe(r, &tracker)
	p, free := obsTake(t, o.Label("kept"), 1000, s)
	before := tracker.Live()

	require.Error(t, o.Deallocate(p, mr.Layout{Size: 999}, s))
	require.Error(t, o.Deallocate(p+1, mr.Layout{Size: 1000}, s))
	assert.Equal(t, before, tracker.Live())
	free()
	require.Error(t, o.Deallocate(p, mr.Layout{Size: 1000}, s))
	assert.Empty(t, tracker.Live(), "a double free brings nothing back")
}

func TestRefusalsNameTheLargestHolders(t *testing.T) {
	errQuota := errors.New("quota")
	for name, c := range map[string]struct {
		sink adapt.Sink
		wrap func(error) error
	}{
		"tracker":       {&adapt.Tracker{}, func(err error) error { return err }},
		"history":       {&adapt.History{}, func(err error) error { return err }},
		"wrapped error": {&adapt.Tracker{}, func(err error) error { return fmt.Errorf("%w: %w", errQuota, err) }},
	} {
		t.Run(name, func(t *testing.T) {
			r, s := obsDevice(t)
			shared := &mr.OutOfMemoryError{Layer: "test"}
			o := adapt.Observe(adapt.Inject(r, adapt.Faults{Allocate: func(call int, _ mr.Layout) error {
				return map[int]error{6: c.wrap(shared)}[call]
			}}), adapt.SinkFunc(func(mr.Record) {}), c.sink)
			for i := range 5 {
				obsTake(t, o.Label(fmt.Sprint("tenant ", i)), 100*(i+1), s)
			}

			_, err := o.Allocate(mr.Layout{Size: 1}, s)
			refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
			require.True(t, ok)
			require.Len(t, refusal.Holders, 3)
			assert.Equal(t, 500, refusal.Holders[0].Bytes)
			assert.ErrorContains(t, err, `largest holders: "tenant 4: `)
			assert.Equal(t, errors.Is(c.wrap(shared), errQuota), errors.Is(err, errQuota))
			assert.Nil(t, shared.Holders, "the upstream's error is not changed")
		})
	}
}

// obsOneAddress has a single block. Its first free makes that available, and then blocks.
type obsOneAddress struct {
	available chan device.Ptr
	pause     func()
}

func (r obsOneAddress) Allocate(mr.Layout, *mr.Stream) (device.Ptr, error) { return <-r.available, nil }

func (r obsOneAddress) Deallocate(p device.Ptr, _ mr.Layout, _ *mr.Stream) error {
	r.available <- p
	r.pause()
	return nil
}

func TestAnAddressReusedDuringItsFreeIsTrackedAndTracedInOrder(t *testing.T) {
	unblock := make(chan struct{})
	upstream := obsOneAddress{make(chan device.Ptr, 1), func() { <-unblock }}
	upstream.available <- 0x1000
	var (
		file    bytes.Buffer
		tracker adapt.Tracker
		group   sync.WaitGroup
	)
	csv := adapt.NewCSV(&file)
	o := adapt.Observe(upstream, &tracker, csv)

	_, freeFirst := obsTake(t, o, 1, nil)
	group.Go(freeFirst)
	_, freeSecond := obsTake(t, o, 2, nil)
	close(unblock)
	group.Wait()

	require.Len(t, tracker.Live(), 1)
	assert.Equal(t, 2, tracker.Live()[0].Layout.Size)
	_, actions := obsReadBack(t, csv, &file)
	assert.Equal(t, []trace.Action{trace.Allocate, trace.Free, trace.Allocate}, actions)
	freeSecond()
	assert.NoError(t, tracker.Leaks())
}
