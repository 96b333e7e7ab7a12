package mr_test

import (
	"errors"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
)

func TestLayoutsAreChecked(t *testing.T) {
	for _, l := range []mr.Layout{{}, {Size: 1, Align: 1}, {Size: 1 << 62}, {Size: 5, Align: 1 << 30}} {
		assert.NoError(t, l.Check(), "%+v", l)
	}
	for cause, l := range map[string]mr.Layout{
		"size -1 is negative": {Size: -1},
		"alignment 3 is no":   {Size: 1, Align: 3},
		"alignment -8 is no":  {Size: 1, Align: -8},
		"256 overflows":       {Size: math.MaxInt},
		"904 overflows":       {Size: 1 << 62, Align: 1 << 62},
	} {
		assert.ErrorIs(t, l.Check(), mr.ErrInvalidLayout)
		assert.ErrorContains(t, l.Check(), cause)
	}
}

// counter is an alloc/free pair over made-up addresses.
type counter struct {
	next  device.Ptr
	sizes []int
	freed []device.Ptr
}

func (c *counter) resource(align int) mr.MemoryResource[device.Ptr] {
	return mr.FromFuncs(mr.Funcs[device.Ptr]{
		Align: align,
		Alloc: func(size int) (device.Ptr, error) { c.sizes = append(c.sizes, size); return c.next, nil },
		Free:  func(p device.Ptr) error { c.freed = append(c.freed, p); return nil },
	})
}

func TestFromFuncsPadsToReachAnAlignmentAndFreesTheBase(t *testing.T) {
	c := &counter{next: 0x1010}
	r, l := c.resource(16), mr.Layout{Size: 100, Align: 4096}
	p, err := r.Allocate(l, nil)
	require.NoError(t, err)
	assert.Equal(t, device.Ptr(0x2000), p)
	assert.Equal(t, []int{100 + 4096 - 16}, c.sizes)

	block, found := mr.Lookup(r, p+99)
	assert.True(t, found)
	assert.Equal(t, mr.Block[device.Ptr]{Ptr: p, Layout: l}, block)
	_, found = mr.Lookup(r, p+100)
	assert.False(t, found)

	assert.ErrorIs(t, mr.Free(r, p+1, nil), mr.ErrInvalidPointer)
	assert.ErrorIs(t, r.Deallocate(p, mr.Layout{Size: 100}, nil), mr.ErrInvalidLayout)
	require.NoError(t, mr.Free(r, p, nil))
	assert.ErrorIs(t, r.Deallocate(p, l, nil), mr.ErrInvalidPointer)
	require.NoError(t, mr.Free(r, 0, nil))
	assert.Equal(t, []device.Ptr{0x1010}, c.freed)
}

func TestFromFuncsCatchesABrokenPair(t *testing.T) {
	l := mr.Layout{Size: 8}
	misaligned := &counter{next: 0x1010}
	_, err := misaligned.resource(0).Allocate(l, nil)
	assert.ErrorContains(t, err, "not aligned as Funcs.Align promises")
	assert.Equal(t, []device.Ptr{0x1010}, misaligned.freed)

	_, err = new(counter).resource(0).Allocate(l, nil)
	assert.ErrorIs(t, err, mr.ErrOutOfMemory, "a null pointer, as from malloc")
	_, err = new(counter).resource(3).Allocate(l, nil)
	assert.ErrorIs(t, err, mr.ErrInvalidLayout)
	_, err = mr.FromFuncs(mr.Funcs[device.Ptr]{}).Allocate(l, nil)
	assert.ErrorContains(t, err, "needs both Alloc and Free")
}

func TestPlainFreeWaitsForTheStream(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	b := buffer[byte](t, device.New(dev), mib, s)
	release := gpu.Hold(s.Handle())
	require.NoError(t, b.Fill(1, s))

	queries, freed := gpu.CallsTo(sim.CallNotify), make(chan error)
	go func() { freed <- b.Free() }()
	until(func() bool { return gpu.CallsTo(sim.CallNotify) > queries })
	assert.Equal(t, mib, gpu.Used(0))
	release()
	require.NoError(t, <-freed)
	assert.Zero(t, gpu.Used(0))
}

func TestAFailedFreeLeavesTheBlockLive(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, r, l := mrtest.Stream(t, dev), device.New(dev), mr.Layout{Size: 1000}
	p, err := r.Allocate(l, s)
	require.NoError(t, err)
	for _, call := range []sim.Call{sim.CallRecord, sim.CallDone, sim.CallFree} {
		gpu.Inject(sim.Fault{Call: call})
		require.Error(t, r.Deallocate(p, l, s), call)
		stats, _ := mr.StatsOf(r)
		assert.Equal(t, 1000, stats.Live.Current)
	}
	require.NoError(t, r.Deallocate(p, l, s))
}

func TestARefusalNamesWhoIsFull(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Capacity: 4 * mib})
	r := device.New(devs[0])
	buffer[byte](t, r, mib, nil)
	_, err := r.Allocate(mr.Layout{Size: 4 * mib}, nil)
	assert.ErrorIs(t, err, mr.ErrOutOfMemory)
	assert.ErrorContains(t, err, "device refused 4 MiB with 3 MiB of 4 MiB free; something must be freed first")
	stats, _ := mr.StatsOf(r)
	assert.Equal(t, 1, stats.Failures)
	_, err = r.Allocate(mr.Layout{Size: 5 * mib}, nil)
	assert.ErrorContains(t, err, "it would not fit even if everything were freed")

	gpu.Inject(sim.Fault{Call: sim.CallAlloc})
	_, err = pinned.New(devs[0]).Allocate(mr.Layout{Size: 1}, nil)
	assert.ErrorContains(t, err, "host refused 1 B")
	_, err = host.New().Allocate(mr.Layout{Size: 1 << 61}, nil)
	assert.ErrorContains(t, err, "host refused 2 EiB")

	gpu.Inject(sim.Fault{Call: sim.CallAlloc, Err: mr.ErrUnsupported})
	_, err = r.Allocate(mr.Layout{Size: 1}, nil)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.NotErrorIs(t, err, mr.ErrOutOfMemory, "errors keep their kind")
}

func TestALentBlockCannotBeFreed(t *testing.T) {
	c := &counter{next: 0x1000}
	r, l := c.resource(0), mr.Layout{Size: 64}
	p, err := r.Allocate(l, nil)
	require.NoError(t, err)
	_, _, err = mr.Export(r, p+64)
	assert.ErrorIs(t, err, mr.ErrInvalidPointer)

	_, endFirst, err := mr.Export(r, p+8)
	require.NoError(t, err)
	_, endSecond, err := mr.Export(r, p)
	require.NoError(t, err)
	require.NoError(t, errors.Join(endFirst(), endFirst()))
	assert.ErrorContains(t, r.Deallocate(p, l, nil), "still exported")
	require.NoError(t, endSecond())
	assert.NoError(t, r.Deallocate(p, l, nil))
}
