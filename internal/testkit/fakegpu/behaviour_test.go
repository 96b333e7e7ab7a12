//go:build linux

package fakegpu

import (
	"runtime/debug"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMemoryIsAsAwkwardAsAllowed(t *testing.T) {
	bothFlavours(t, func(r *rig) {
		t := r.t
		plain, pinned, out := r.alloc(1<<20), r.pinned(100), r.words()
		for _, at := range []uintptr{plain, pinned, r.alloc(1), r.alloc(300), r.alloc(1)} {
			assert.EqualValues(t, 256, at%512)
			assert.Greater(t, at, uintptr(4<<30))
			assert.EqualValues(t, Junk, r.read(at))
		}
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		assert.Panics(t, func() { bytesAt(plain, 1)[0] = 1 })

		r.ok("cuMemsetD8_v2", plain, 1, 1<<20)
		r.sync(0)
		r.ok("cuMemFree_v2", plain)
		require.Equal(t, plain, r.alloc(1<<20))
		for _, offset := range []uintptr{0, 1 << 19, 1<<20 - 1} {
			assert.EqualValues(t, Junk, r.read(plain+offset))
		}
		r.ok("cuMemFreeHost", pinned)
		assert.EqualValues(t, Poison, bytesAt(pinned, 100)[99])

		r.SetCapacity(r.Used(0) + 10)
		r.gives(2, "cuMemAlloc_v2", out, 11)
		assert.Equal(t, []byte{Junk, Junk}, bytesAt(out, 2))
		r.gives(2, "cuMemHostAlloc", out, ^uintptr(0), 3)
		r.alloc(10)
	})
}

func TestWorkRunsOnlyWhenWaitedFor(t *testing.T) {
	bothFlavours(t, func(r *rig) {
		s, other, pinned := r.stream(), r.stream(), r.pinned(8)
		r.ok("cuEventQuery", r.event())
		r.fill(pinned, 1, s)
		r.fill(pinned+4, 2, other)
		e := r.mark(s)
		release := r.hold(s)
		r.gives(notReady, "cuEventQuery", e)
		assert.EqualValues(r.t, Junk, bytesAt(pinned, 1)[0])
		r.ok("cuEventQuery", e)
		assert.Equal(r.t, []byte{1, Junk}, bytesAt(pinned+3, 2))

		r.ok("cuEventRecord", e, s)
		r.ok("cuStreamWaitEvent", other, e, 0)
		r.ok("cuEventRecord", e, r.stream()) // The wait keeps the earlier record.
		r.fill(pinned, 3, other)
		for range 3 {
			r.gives(notReady, "cuStreamQuery", other)
		}
		release()
		release()
		r.ok("cuStreamQuery", other)
		assert.Equal(r.t, []byte{3, 2}, bytesAt(pinned+3, 2))
	})
}

func TestSynchronousCopyToTheDeviceReturnsEarly(t *testing.T) {
	bothFlavours(t, func(r *rig) {
		plain, host, blocking := r.alloc(4), r.words(5), r.get("cuStreamCreateWithPriority", 0, 0)
		require.Zero(r.t, r.copy(plain, host, 4))
		bytesAt(host, 1)[0] = 6
		r.gives(notReady, "cuStreamQuery", 0)
		assert.EqualValues(r.t, 5, r.read(plain))
		r.fill(plain, 7, blocking)
		assert.EqualValues(r.t, 7, r.read(plain), "the default stream waits for a blocking one")
	})
}

func TestDestroyingAStreamWaitsOnlyOnHIP(t *testing.T) {
	bothFlavours(t, func(r *rig) {
		s, pinned := r.stream(), r.pinned(4)
		r.fill(pinned, 1, s)
		r.ok("cuStreamDestroy_v2", s)
		assert.Equal(r.t, s, r.stream())
		assert.Equal(r.t, r.hip, bytesAt(pinned, 1)[0] == 1)
		r.ok("cuCtxSynchronize")
		assert.EqualValues(r.t, 1, bytesAt(pinned, 1)[0])
	})
}

func TestKernelSpinsUntilItsGateOpens(t *testing.T) {
	r := start(t, CUDA, Config{})
	kernel, s, plain, gate := r.kernel(), r.stream(), r.alloc(4), r.pinned(4)
	clear(bytesAt(gate, 4))
	require.Zero(t, r.launch(kernel, s, 0, 0, 1, gate))
	r.sync(s)
	require.Zero(t, r.launch(kernel, s, plain, 7, uintptr(time.Hour), gate))
	r.Run()
	r.gives(notReady, "cuStreamQuery", s)
	bytesAt(gate, 1)[0] = 1
	r.sync(s)
	assert.EqualValues(t, 7, r.read(plain))
	r.gives(218, "cuModuleLoadData", r.words(), r.text("no PTX"))
}

func TestGraphsReplayForkedWork(t *testing.T) {
	bothFlavours(t, func(r *rig) {
		s, fork, plain := r.stream(), r.stream(), r.alloc(4)
		graph := r.capture(s, func() {
			r.alloc(1)
			r.after(fork, s)
			r.fill(plain, 1, fork)
			r.after(s, fork)
		})
		r.ok("cuCtxSynchronize")
		assert.EqualValues(r.t, Junk, r.read(plain))
		r.ok("cuGraphLaunch", graph, s)
		r.ok("cuGraphExecDestroy", graph)
		r.sync(s)
		assert.EqualValues(r.t, 1, r.read(plain))

		r.ok("cuStreamBeginCapture_v2", s, global)
		r.ok("cuThreadExchangeStreamCaptureMode", r.words(relaxed))
		r.alloc(1)
	})
}

func TestGraphsUseThePagesThatAreMappedAtLaunch(t *testing.T) {
	bothFlavours(t, func(r *rig) {
		s, base := r.stream(), r.reserve(2)
		r.mapAt(base, r.page())
		r.mapAt(base+pageSize, r.page())
		graph := r.capture(s, func() { r.fill(base+pageSize-2, 7, s) })
		r.ok("cuMemUnmap", base, pageSize)
		r.ok("cuMemUnmap", base+pageSize, pageSize)
		r.trips(1, "is not mapped", "cuGraphLaunch", graph, s)
		r.ok("cuMemMap", base, 2*pageSize, 0, r.get("cuMemCreate", 2*pageSize, r.properties(0), 0), 0)
		r.trips(1, "was not granted", "cuGraphLaunch", graph, s)
		r.ok("cuMemSetAccess", base, 2*pageSize, r.access(0, 3), 1)
		r.ok("cuGraphLaunch", graph, s)
		r.sync(s)
		assert.EqualValues(r.t, 7, r.read(base+pageSize+1))
	})
}

func TestThousandsOfReservationsFit(t *testing.T) {
	bothFlavours(t, func(r *rig) {
		for range 4000 {
			r.reserve(1 << 30 / pageSize)
		}
	})
}

func TestPagesAliasAndOutliveTheirHandle(t *testing.T) {
	r := start(t, CUDA, Config{})
	base, page, a, b := r.reserve(3), r.page(), r.stream(), r.stream()
	r.mapAt(base, page)
	r.mapAt(base+pageSize, r.page())
	r.mapAt(base+2*pageSize, page)
	r.ok("cuMemRelease", page)
	r.ok("cuMemsetD8Async", base+pageSize-1, 5, 2, a)
	r.trips(0, "unordered use", "cuMemsetD8Async", base+3*pageSize-1, 5, 1, b)
	r.sync(a)
	r.ok("cuMemUnmap", base, pageSize) // Work on the other address does not hold this one.
	r.sync(b)
	assert.EqualValues(t, 5, r.read(base+pageSize))
	assert.EqualValues(t, 5, r.read(base+3*pageSize-1))
	assert.Equal(t, 2*pageSize, r.Used(0))
	r.ok("cuMemUnmap", base+2*pageSize, pageSize)
	assert.Equal(t, pageSize, r.Used(0))
}

func TestOnlyCUDAAlignsReservations(t *testing.T) {
	bothFlavours(t, func(r *rig) {
		assert.Equal(r.t, r.hip, r.get("cuMemAddressReserve", pageSize, 1<<30, 0, 0)%(1<<30) != 0)
	})
}

func TestAsyncPoolDefersFreesAndTrims(t *testing.T) {
	bothFlavours(t, func(r *rig) {
		s, other, pool := r.stream(), r.stream(), r.get("cuMemPoolCreate", r.properties(0))
		take := func(s uintptr) uintptr { return r.get("cuMemAllocFromPoolAsync", 100, pool, s) }
		counters := func() (values []uintptr) {
			for attribute := uintptr(5); attribute <= 8; attribute++ {
				out := r.words()
				r.ok("cuMemPoolGetAttribute", pool, attribute, out)
				values = append(values, wordAt(out))
			}
			return values
		}
		release := r.hold(s)
		block := take(s)
		r.ok("cuMemFreeAsync", block, s)
		r.ok("cuMemPoolTrimTo", pool, 0)
		second := take(other)
		assert.NotEqual(r.t, block, second)
		assert.Equal(r.t, block, take(s))
		r.ok("cuMemFreeAsync", block, s)
		release()
		r.sync(s)
		assert.Equal(r.t, []uintptr{100, 200, 100, 200}, counters())

		r.ok("cuMemPoolSetAttribute", pool, 4, r.words(^uintptr(0)))
		r.ok("cuMemFreeAsync", take(s), s)
		r.sync(s)
		assert.Equal(r.t, 200, r.Used(0))
		r.ok("cuMemPoolDestroy", pool)
		assert.Equal(r.t, 100, r.Used(0))
		r.ok("cuMemFreeAsync", second, other)
		r.SetCapacity(150)
		r.alloc(150)
	})
}

func TestHIPAnswersInItsOwnWay(t *testing.T) {
	r := start(t, HIP, Config{})
	out := r.words()
	assert.Zero(t, r.alloc(0))
	r.gives(209, "hipModuleLoadData", out, r.text(".version .entry"))
	r.ok("hipPointerGetAttributes", out, r.get("hipMallocManaged", 1, 1))
	assert.Equal(t, []int{3, 1}, []int{intAt(out), intAt(out + 24)})
	r.gives(801, "hipPointerGetAttribute", out, 1, r.alloc(1))
	assert.EqualValues(t, 1, r.get("hipDeviceGetAttribute", 88, 0), "88 means pools")

	old := start(t, HIP, Config{Version: 60032831})
	assert.Zero(t, old.reserve(1))
	assert.Zero(t, old.get("hipDeviceGetAttribute", 88, 0))
	assert.Zero(t, old.get("hipDeviceGetAttribute", 89, 0))
}
