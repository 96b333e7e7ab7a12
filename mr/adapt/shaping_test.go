package adapt_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestAlignRaisesBlocksFromTheThresholdUp(t *testing.T) {
	k := newKit(t, sim.Config{})
	r := adapt.Align(k.pool, 64*oneKiB, oneKiB)
	for size, want := range map[int]int{oneKiB - 1: mr.DefaultAlign, oneKiB: 64 * oneKiB} {
		p := take(t, r, size, k.a)
		below, _ := k.pool.Lookup(p)
		assert.Equal(t, want, below.Layout.Alignment())
		give(t, r, p, size, k.a)
	}
}

func TestCastShowsTheAbilitiesOfItsSourceAndNoOthers(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	p := poolOver(t, device.New(devs[0]), pool.Options{})
	type theirs = foreignPtr[device.Ptr]
	r := adapt.Cast[theirs](p)
	ptr := take(t, r, oneKiB, nil)
	below, _ := p.Lookup(device.Ptr(ptr))
	assert.Equal(t, oneKiB, below.Layout.Size)
	assert.Same(t, devs[0], mr.DeviceOf(r))
	assert.Equal(t, p.Segments(), mr.SegmentsOf(r))
	require.NoError(t, mr.GrantPeer(r, devs[1]))
	_, end, err := mr.Export(r, ptr)
	require.NoError(t, err)
	require.NoError(t, end())
	require.NoError(t, mr.Free(r, ptr, nil))
	require.NoError(t, mr.Trim(t.Context(), r, 0))
	assert.Zero(t, gpu.Used(0))
	mr.ResetStats(r, mr.Peaks)
	stats, _ := mr.StatsOf(r)
	assert.Equal(t, mr.Gauge{Added: oneKiB, Removed: oneKiB}, stats.Live)

	bare := adapt.Cast[theirs](unbacked{})
	_, has := mr.StatsOf(bare)
	assert.False(t, has)
	_, _, err = mr.Export(bare, 256)
	assert.ErrorIs(t, err, mr.ErrUnsupported)
}

func TestMemoryCannotBeCastForAProcessorThatCannotTouchIt(t *testing.T) {
	_, err := adapt.Cast[pinned.Ptr](unbacked{}).Allocate(bytesOf(1), nil)
	assert.ErrorContains(t, err, "device memory cannot be used as pinned memory")
	_, err = adapt.Cast[device.Ptr](host.New()).Allocate(bytesOf(1), nil)
	assert.ErrorContains(t, err, "host memory cannot be used as device memory")
}

func TestSpillGoesToManagedMemoryWhenTheDeviceIsFull(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2, Capacity: 2 * oneMiB})
	first := poolOver(t, device.New(devs[0]), pool.Options{})
	second := poolOver(t, managed.New(devs[0]), pool.Options{MaxSize: 4 * oneMiB})
	r, s := adapt.Spill(first, second), mrtest.Stream(t, devs[0])
	near, far := take(t, r, 2*oneMiB, s), take(t, r, 4*oneMiB, s)
	_, isManaged := gpu.Placement(driver.Addr(far))
	assert.True(t, isManaged)
	foreign := mrtest.Stream(t, devs[1])
	assert.ErrorIs(t, r.Deallocate(far, bytesOf(4*oneMiB), foreign), mr.ErrWrongDevice, "it counts as device memory")
	_, err := adapt.Cast[device.Ptr](second).Allocate(bytesOf(1), foreign)
	assert.ErrorIs(t, err, mr.ErrWrongDevice)
	refusal := refusalOf(t, r, oneMiB, s)
	assert.Regexp(t, "pool refused.*the first choice.*device refused", refusal.Error())

	stats, _ := mr.StatsOf(r)
	assert.Equal(t, []int{6 * oneMiB, 6 * oneMiB, 1}, []int{stats.Live.Current, stats.Reserved.Current, stats.Failures})
	assert.Len(t, mr.SegmentsOf(r), 2)
	require.NoError(t, mr.GrantPeer(r, devs[1]))
	_, end, err := mr.Export(r, near+1)
	require.NoError(t, err)
	require.NoError(t, end())
	_, _, err = mr.Export(r, 256)
	assert.ErrorIs(t, err, mr.ErrInvalidPointer)

	require.NoError(t, mr.Free(r, near, s))
	require.NoError(t, mr.Free(r, far, s))
	require.NoError(t, mr.Trim(t.Context(), r, 4*oneMiB))
	mr.ResetStats(r, mr.Peaks|mr.Totals)
	stats, _ = mr.StatsOf(r)
	assert.Equal(t, []int{0, 2 * oneMiB, 0}, []int{stats.Live.Peak, stats.Reserved.Peak, stats.Failures})
}

func TestFallbackWaitsForWhicheverComesFree(t *testing.T) {
	k := newKit(t, sim.Config{})
	small := pool.Options{MaxSize: 2 * oneMiB}
	r := adapt.Fallback(poolOver(t, device.New(k.dev), small), poolOver(t, device.New(k.dev), small))
	x, y := take(t, r, 2*oneMiB, k.a), take(t, r, 2*oneMiB, k.b)
	k.hold(k.a)
	release := k.hold(k.b)
	give(t, r, x, 2*oneMiB, k.a)
	give(t, r, y, 2*oneMiB, k.b)
	refusal := refusalOf(t, r, 2*oneMiB, nil)
	release()
	require.NoError(t, refusal.Wait(t.Context()))
	assert.Equal(t, y, take(t, r, 2*oneMiB, nil))
	give(t, r, y, 2*oneMiB, nil)
}

func TestFallbackHidesNoOtherError(t *testing.T) {
	failingWith := func(err error) onDevice {
		return adapt.Inject(unbacked{}, adapt.Faults{Allocate: func(int, mr.Layout) error { return err }})
	}
	_, err := adapt.Fallback(failingWith(errOnPurpose), unbacked{}).Allocate(bytesOf(1), nil)
	assert.ErrorIs(t, err, errOnPurpose)
	_, err = adapt.Fallback(adapt.Limit(unbacked{}, 0), failingWith(errOnPurpose)).Allocate(bytesOf(1), nil)
	assert.ErrorIs(t, err, errOnPurpose)
}

func TestZeroClearsBehindTheLastUsersWork(t *testing.T) {
	k := newKit(t, sim.Config{})
	r := adapt.Zero(k.pool)
	secret := take(t, r, oneKiB, k.a)
	release := k.hold(k.a)
	k.fill(secret, oneKiB, 0xAA, k.a)
	give(t, r, secret, oneKiB, k.a)
	p := take(t, r, oneKiB, k.a)
	require.Equal(t, secret, p)
	release()
	assert.Equal(t, make([]byte, oneKiB), k.read(p, oneKiB, k.a))
	give(t, r, p, oneKiB, k.a)

	p = take(t, r, oneKiB, nil)
	assert.Equal(t, make([]byte, oneKiB), k.read(p, oneKiB, nil))
	give(t, r, p, oneKiB, nil)
}

func TestZeroClearsHostVisibleMemoryBeforeItReturns(t *testing.T) {
	k := newKit(t, sim.Config{})
	r := adapt.Zero(poolOver(t, pinned.New(k.dev), pool.Options{}))
	k.hold(k.a)
	buf, err := mr.Make[byte](r, oneKiB, k.a)
	require.NoError(t, err)
	assert.Equal(t, make([]byte, oneKiB), mr.Elements(buf))
	require.NoError(t, buf.Free())
}

func TestFailedFillGivesTheBlockBack(t *testing.T) {
	k := newKit(t, sim.Config{})
	for _, r := range []onDevice{adapt.Zero(k.pool), adapt.Guard(k.pool)} {
		k.gpu.Inject(sim.Fault{Call: sim.CallFill, Err: errOnPurpose})
		_, err := r.Allocate(bytesOf(oneKiB), k.a)
		assert.ErrorIs(t, err, errOnPurpose)
		assert.Zero(t, k.pool.Stats().Blocks.Current)
	}
}

func TestGuardFindsWritesOnEitherSide(t *testing.T) {
	for offset, want := range map[int]string{-1: "offset -1 ", 1000: "offset 1000 ", 1255: "offset 1255 "} {
		k := newKit(t, sim.Config{})
		r := adapt.Guard(k.pool)
		p := take(t, r, 1000, k.a)
		k.fill(p, 1000, 7, k.a)
		k.fill(p+device.Ptr(offset), 1, 7, k.a)
		err := r.Deallocate(p, bytesOf(1000), k.a)
		assert.ErrorIs(t, err, adapt.ErrOverrun)
		assert.ErrorContains(t, err, want)
		assert.Equal(t, bytes.Repeat([]byte{7}, 1000), k.read(p, 1000, k.a))
		stats, _ := mr.StatsOf(r)
		assert.Equal(t, mr.Gauge{Current: 1000, Peak: 1000, Added: 1000}, stats.Live)
		give(t, r, p, 1000, k.a)
	}
}

func TestGuardPoisonsNewAndFreedMemory(t *testing.T) {
	k := newKit(t, sim.Config{})
	r := adapt.Guard(k.pool)
	p := take(t, r, 100, k.a)
	assert.Equal(t, bytes.Repeat([]byte{0xFF}, 100), k.read(p, 100, k.a))
	k.gpu.Inject(sim.Fault{Call: sim.CallRead, Err: errOnPurpose})
	assert.ErrorIs(t, r.Deallocate(p, bytesOf(100), k.a), errOnPurpose)
	give(t, r, p, 100, k.a)
	assert.Equal(t, bytes.Repeat([]byte{0xDD}, 100), k.read(p, 100, k.a))
	assert.ErrorContains(t, k.gpu.TakeErr(), "use after free")
}

func TestGuardWorksOnPlainHostMemory(t *testing.T) {
	buf, err := mr.Make[byte](adapt.Guard(host.New()), 10, nil)
	require.NoError(t, err)
	assert.Equal(t, bytes.Repeat([]byte{0xFF}, 10), mr.Elements(buf))
	*(*byte)((buf.Ptr() + 10).Host()) = 1
	assert.ErrorIs(t, buf.Free(), adapt.ErrOverrun)
	assert.NoError(t, buf.Free())
}

// releaseOnceWatched lets a held stream go when somebody has asked the driver about an event.
func (k kit) releaseOnceWatched(release func()) {
	asked := k.gpu.CallsTo(sim.CallDone)
	go func() {
		yieldUntil(func() bool { return k.gpu.CallsTo(sim.CallDone) > asked || k.t.Context().Err() != nil })
		release()
	}()
}

func TestGuardWaitsForItsOwnFills(t *testing.T) {
	k := newKit(t, sim.Config{})
	r, release := adapt.Guard(k.pool), k.hold(k.a)
	unused := take(t, r, oneKiB, k.a)
	k.releaseOnceWatched(release)
	give(t, r, unused, oneKiB, nil)
}

func TestGuardDoesNotPoisonABlockThatAMarkedStreamStillUses(t *testing.T) {
	k := newKit(t, sim.Config{})
	o := closedAtEnd(t, adapt.MultiStream(k.pool))
	r := adapt.Guard(o)
	p, duplicate := take(t, r, oneKiB, nil), take(t, k.pool, oneKiB, k.b)
	k.fill(p, oneKiB, 7, nil)
	release := k.hold(k.b)
	require.NoError(t, mr.Copy(k.view(duplicate, oneKiB), k.view(p, oneKiB), k.b))
	require.NoError(t, o.UseOn(p, k.b))
	k.releaseOnceWatched(release)
	give(t, r, p, oneKiB, nil)
	assert.Equal(t, bytes.Repeat([]byte{7}, oneKiB), k.read(duplicate, oneKiB, k.b))
	give(t, k.pool, duplicate, oneKiB, k.b)
}

// forGraphs serves a capturing stream, as a private pool does.
type forGraphs struct{ *pool.Pool[device.Ptr] }

func (f forGraphs) Allocate(l mr.Layout, _ *mr.Stream) (device.Ptr, error) {
	return f.Pool.Allocate(l, nil)
}

func TestGuardsOfAGraphThatNeverRanRaiseNoAlarm(t *testing.T) {
	k := newKit(t, sim.Config{})
	r := adapt.Guard(forGraphs{k.pool})
	var p device.Ptr
	graph, err := k.a.Capture(func() (err error) {
		p, err = r.Allocate(bytesOf(oneKiB), k.a)
		return err
	})
	require.NoError(t, err)
	require.NoError(t, graph.Close())
	give(t, r, p, oneKiB, k.a)
}

func TestAGuardedBlockOutlastsABadFreeAndItsDevice(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Devices: 2})
	marks := adapt.MultiStream(device.New(devs[0]))
	r, s := adapt.Guard(marks), mrtest.Stream(t, devs[0])
	p := take(t, r, 100, nil)
	assert.ErrorIs(t, r.Deallocate(p, bytesOf(100), mrtest.Stream(t, devs[1])), mr.ErrWrongDevice)
	require.NoError(t, marks.UseOn(p, s))
	repair := gpu.Inject(sim.Fault{Call: sim.CallRecord, Sticky: true})
	assert.Error(t, r.Deallocate(p, bytesOf(100), nil), "it cannot tell when the marked stream is done")
	repair()

	require.NoError(t, devs[0].Close())
	give(t, r, p, 100, nil)
	require.NoError(t, marks.Close())
	assert.Zero(t, gpu.Used(0))
}

// curt refuses everything, with no figures.
type curt struct{ unbacked }

func (curt) Allocate(mr.Layout, *mr.Stream) (device.Ptr, error) { return 0, mr.ErrOutOfMemory }

func TestFallbackKeepsTheRefusalThatExplainsItself(t *testing.T) {
	explained, bare := adapt.Limit(unbacked{}, 0), curt{}
	for _, r := range []onDevice{adapt.Fallback(explained, bare), adapt.Fallback(bare, explained)} {
		assert.Equal(t, "limit", refusalOf(t, r, 1, nil).Layer)
	}
}

func TestAFillThatCannotBeWaitedForDoesNotLandOnTheNextOwner(t *testing.T) {
	for _, over := range []func(onDevice) onDevice{adapt.Zero[device.Ptr], adapt.Guard[device.Ptr]} {
		k := newKit(t, sim.Config{})
		give(t, k.pool, take(t, k.pool, oneKiB, nil), oneKiB, nil)
		clearFault := k.gpu.Inject(sim.Fault{Call: sim.CallRecord, Sticky: true, Err: errOnPurpose})
		_, err := over(k.pool).Allocate(bytesOf(100), nil)
		clearFault()
		require.ErrorIs(t, err, errOnPurpose)
		require.ErrorAs(t, err, new(*mr.UnfinishedError))
		give(t, k.pool, take(t, k.pool, oneKiB, nil), oneKiB, nil) // the detector reports an early reuse
		require.NoError(t, k.dev.Synchronize(t.Context()))
		assert.Zero(t, k.pool.Stats().Blocks.Current)
	}
}
