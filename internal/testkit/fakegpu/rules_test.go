//go:build linux

package fakegpu

import (
	"io/fs"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver/sim"
)

var (
	both     = Flavours()
	cudaOnly = []Flavour{CUDA}
	hipOnly  = []Flavour{HIP}
)

// TestEveryCheckTrips breaks each rule, and then looks in the C source for a complaint that it has not provoked.
func TestEveryCheckTrips(t *testing.T) {
	tripped = nil
	pending := 0
	for _, group := range []struct {
		name     string
		flavours []Flavour
		test     func(r *rig)
	}{
		{"entry", both, breakEntryRules}, {"contexts", cudaOnly, breakContextRules},
		{"memory", both, breakMemoryRules}, {"copies", both, breakCopyRules}, {"order", both, breakOrderRules},
		{"events", both, breakEventRules}, {"kernels", cudaOnly, breakKernelRules},
		{"capture", both, breakCaptureRules}, {"pools", both, breakPoolRules}, {"pages", both, breakPageRules},
		{"sharing", both, breakSharingRules}, {"quirks", hipOnly, breakHIPRules},
		{"created contexts", cudaOnly, breakCreatedContextRules}, {"platforms", both, breakPlatformRules},
		{"pitched copies", both, breakPitchedRules},
	} {
		for _, f := range group.flavours {
			pending++
			t.Run(group.name+"/"+string(f), func(t *testing.T) {
				group.test(start(t, f, Config{}))
				pending--
			})
		}
	}
	if pending > 0 {
		return
	}
	seen, complaints := strings.Join(tripped, "\n"), complaintsInSource(t)
	assert.Greater(t, len(complaints), 90)
	for _, complaint := range complaints {
		assert.True(t, complaint.MatchString(seen), "nothing trips %q", complaint)
	}
}

func complaintsInSource(t *testing.T) (complaints []*regexp.Regexp) {
	check := regexp.MustCompile(`\b(RULE|VALID|violate|spoil|spoil_by_id)\([^;]*;` +
		`|(return|problem =) [^;]*"(is|was|runs) [^;]*;`)
	literal, verb := regexp.MustCompile(`"([^"]*)"`), regexp.MustCompile(`%#?(ll|z)?[a-z]`)
	files, err := fs.Glob(sources, "c/*.c")
	require.NoError(t, err)
	for _, file := range files {
		text, err := sources.ReadFile(file)
		require.NoError(t, err)
		for _, statement := range check.FindAllString(string(text), -1) {
			for _, format := range literal.FindAllStringSubmatch(statement, -1) {
				pattern := verb.ReplaceAllString(regexp.QuoteMeta(format[1]), ".*")
				complaints = append(complaints, regexp.MustCompile(pattern))
			}
		}
	}
	return complaints
}

func (r *rig) flavour() Flavour {
	if r.hip {
		return HIP
	}
	return CUDA
}

func breakEntryRules(r *rig) {
	out := r.words()
	bare(r.t, r.flavour(), Config{}).trips(3, "before init", "cuDeviceGetCount", out)
	r.trips(1, "flags are 1", "cuInit", 1)
	r.trips(1, "output is NULL", "cuMemAlloc_v2", 0, 1)
	r.trips(1, "unknown attribute", "cuDeviceGetAttribute", out, 102_000, 0)
	r.trips(1, "bad flags", "cuStreamCreateWithPriority", out, 2, 0)

	s := r.stream()
	r.trips(1, "function is NULL", "cuLaunchHostFunc", s, 0, 0)
	r.ok("cuLaunchHostFunc", s, r.symbol("cuInit"), 0)
	r.trips(0, "host callback", "cuStreamSynchronize", s)

	r.trips(1, "gate", "cuStreamWaitValue32_v2", s, r.alloc(4), 1, 0)
	r.trips(1, "no comparison", "cuStreamWaitValue32_v2", s, r.pinned(4), 1, 1)

	r.trips(400, "dead or foreign event", "cuEventQuery", s)
	r.trips(400, "dead or foreign stream", "cuStreamQuery", s&0xFFFF_FFFF+3)
	r.ok("cuStreamDestroy_v2", s)
	r.trips(400, "dead or foreign stream", "cuStreamQuery", s)
	r.hold(s)()
	r.reported("cannot hold")
}

func breakContextRules(r *rig) {
	r.elsewhere(func() {
		r.trips(201, "no context", "cuMemAlloc_v2", r.words(), 1)
		r.trips(201, "no context", "cuCtxPopCurrent_v2", 0)
	})
	r.trips(201, "is no context", "cuCtxPushCurrent_v2", 1)

	context := r.use(1)
	r.alloc(1000)
	r.mark(r.stream())
	r.get("cuMemAllocAsync", 100, 0)
	r.trips(0, "destroyed 4 live", "cuDevicePrimaryCtxRelease_v2", 1)
	assert.Zero(r.t, r.Used(1))
	r.trips(201, "more often", "cuDevicePrimaryCtxRelease_v2", 1)
	r.trips(709, "is released", "cuCtxSynchronize")
	r.trips(709, "is released", "cuCtxPushCurrent_v2", context)

	context = r.use(0)
	for range 63 {
		r.ok("cuCtxPushCurrent_v2", context)
	}
	r.trips(1, "never popped", "cuCtxPushCurrent_v2", context)
}

func breakMemoryRules(r *rig) {
	out, plain, pinned, managed := r.words(), r.alloc(1000), r.pinned(1000), r.get("cuMemAllocManaged", 1000, 1)
	r.trips(1, "size is 0", "cuMemAllocManaged", out, 0, 1)
	r.trips(1, "attach", "cuMemAllocManaged", out, 1, 0)
	r.trips(1, "mapped and portable", "cuMemHostAlloc", out, 1, 0)
	r.trips(1, "another kind", "cuMemFree_v2", pinned)
	r.trips(1, "another kind", "cuMemFreeHost", managed)
	r.trips(1, "not allocated", "cuMemFree_v2", out)
	if !r.hip {
		r.trips(1, "size is 0", "cuMemAlloc_v2", out, 0)
		r.trips(1, "inside", "cuMemFree_v2", plain+1)
	}
	r.ok("cuMemFree_v2", plain)
	r.trips(1, "not allocated", "cuMemFree_v2", plain)

	r.trips(1, "not managed", "cuMemAdvise", pinned, 1, 1, 0)
	r.trips(1, "bad advice", "cuMemAdvise", managed, 1, 7, 0)
	r.trips(1, "bad size", "cuMemPrefetchAsync", managed, 1001, 0, 0)
	r.trips(1, "no memory at all", "cuMemHostRegister_v2", 4096, 1, 3)
	r.trips(1, "bad flags", "cuMemHostRegister_v2", out, 1, 4)
	r.trips(1, "unknown attribute", "cuPointerGetAttribute", out, 99, pinned)
	r.trips(1, "no attributes", "cuPointerGetAttributes", 0, 0, 0, pinned)
}

func breakCopyRules(r *rig) {
	plain, host, s := r.alloc(100), r.words(), r.stream()
	r.trips(1, "past the end", "cuMemsetD8Async", plain+1, 0, 100, s)
	r.trips(1, "not allocated", "cuMemsetD8Async", plain+100, 0, 1, s)
	r.trips(1, "pageable", "cuMemsetD8Async", host, 0, 1, s)
	r.trips(1, "run of words", "cuMemsetD32Async", plain+1, 0, 1, s)
	assert.Equal(r.t, 1, r.copy(plain, plain+1, 2))
	r.reported("overlap")
	r.ok("cuMemHostRegister_v2", host, 8, 3|8)
	r.trips(1, "read-only", "cuMemsetD8Async", host, 0, 1, s)

	first, second := r.use(0), r.use(1)
	r.trips(1, "without peer access", "cuMemsetD8Async", plain, 0, 1, 0)
	enable := "hipDeviceEnablePeerAccess"
	if !r.hip {
		enable = "cuCtxEnablePeerAccess"
		r.trips(1, "not on device 0", "cuMemcpyPeerAsync", r.alloc(1), first, plain, second, 1, 0)
	}
	r.ok(enable, first, 0)
	r.gives(704, enable, first, 0)
	r.fill(plain, 1, 0)
}

func breakOrderRules(r *rig) {
	a, b, plain := r.stream(), r.stream(), r.alloc(8)
	r.fill(plain, 1, a)
	r.fill(plain+4, 1, b)
	r.Run() // That work has run is no order.
	r.trips(0, "unordered use", "cuMemsetD8Async", plain+3, 2, 1, b)
	r.sync(a)
	r.trips(0, "queued users", "cuMemFree_v2", plain)
	r.trips(0, "when the work ran", "cuStreamSynchronize", b)
}

func breakEventRules(r *rig) {
	out, s := r.words(), r.stream()
	untimed, timed := r.mark(s), r.get("cuEventCreate", 0)
	r.trips(1, "cannot be timed", "cuEventCreate", out, 4)
	r.trips(400, "not timed", "cuEventElapsedTime", out, untimed, untimed)
	r.trips(400, "never recorded", "cuEventElapsedTime", out, timed, timed)
	r.trips(1, "flags are 1", "cuStreamWaitEvent", s, timed, 1)
	r.use(1)
	r.trips(400, "two devices", "cuEventRecord", timed, r.stream())
	r.ok("cuEventDestroy_v2", timed)
	r.trips(400, "dead or foreign event", "cuEventDestroy_v2", timed)
}

func breakCreatedContextRules(r *rig) {
	primary := r.get("cuCtxGetCurrent")
	r.trips(1, "has a context already", "cuCtxCreate_v2", r.words(), 0, 0)
	r.trips(1, "released, not destroyed", "cuCtxDestroy_v2", primary)
	created := r.get("cuCtxCreate_v2", 0, 1)
	assert.Equal(r.t, created, r.get("cuCtxGetCurrent"))
	r.trips(1, "has a created context", "cuDevicePrimaryCtxRetain", r.words(), 1)
	r.alloc(256)
	r.trips(0, "took 1 live", "cuCtxDestroy_v2", created)
	assert.Equal(r.t, primary, r.get("cuCtxGetCurrent"))
	assert.NotEqual(r.t, created, r.use(1))
	r.trips(201, "is no context", "cuCtxSetCurrent", created)
}

func breakKernelRules(r *rig) {
	kernel, s := r.kernel(), r.stream()
	r.trips(1, "image is NULL", "cuModuleLoadData", r.words(), 0)
	r.trips(1, "empty", "cuLaunchKernel", kernel, 0, 1, 1, 1, 1, 1, 0, s, r.words(), 0)
	r.trips(1, "four arguments", "cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, s, 0, 0)
	require.Zero(r.t, r.launch(kernel, s, 0, 0, 1, r.alloc(4)))
	r.trips(0, "gate", "cuStreamSynchronize", s)
	r.use(1)
	assert.Equal(r.t, 400, r.launch(kernel, r.stream(), 0, 0, 0, 0))
	r.reported("another context")
}

func breakCaptureRules(r *rig) {
	out, s, other, blocking := r.words(), r.stream(), r.stream(), r.get("cuStreamCreateWithPriority", 0, 0)
	plain, outside := r.alloc(4), r.mark(r.stream())
	graph := r.capture(s, func() { r.fill(plain, 1, s) })
	// HIP leaves the stream of a failed capture in it. The stream that replaces it gets the same handle.
	recoverStream := func(s uintptr) {
		if r.hip {
			r.trips(999, "HIP crashes", "cuStreamEndCapture", s, out)
			r.ok("cuStreamDestroy_v2", s)
			require.Equal(r.t, s, r.stream())
		}
	}
	spoils := func(s, mode uintptr, misuse func()) {
		r.t.Helper()
		r.ok("cuStreamBeginCapture_v2", s, mode)
		misuse()
		r.ok("cuStreamIsCapturing", s, out)
		assert.Equal(r.t, 2, intAt(out))
		r.gives(901, "cuMemsetD8Async", plain, 0, 1, s)
		r.gives(901, "cuStreamEndCapture", s, out)
		assert.Zero(r.t, wordAt(out))
		recoverStream(s)
	}
	unsafeCall := func() { r.trips(900, "unsafe", "cuMemAlloc_v2", out, 1) }
	spoils(s, threadLocal, unsafeCall)
	spoils(s, global, func() { r.elsewhere(func() { r.use(0); unsafeCall() }) })
	spoils(s, relaxed, func() { r.trips(900, "capturing stream", "cuStreamQuery", s) })
	spoils(s, relaxed, func() { r.trips(900, "capturing stream", "cuCtxSynchronize") })
	spoils(s, relaxed, func() { r.trips(907, "captured event", "cuEventQuery", r.mark(s)) })
	spoils(s, relaxed, func() { r.trips(905, "outside event", "cuStreamWaitEvent", s, outside, 0) })
	spoils(s, relaxed, func() { r.trips(906, "cannot join", "cuStreamWaitEvent", 0, r.mark(s), 0) })
	spoils(s, relaxed, func() { r.trips(900, "is capturing", "cuGraphLaunch", graph, s) })
	spoils(s, relaxed, func() { r.trips(1, "belong to the graph", "cuMemAllocAsync", out, 1, s) })
	if !r.hip {
		here := r.use(0)
		spoils(s, relaxed, func() {
			r.trips(900, "cannot be captured", "cuMemcpyPeerAsync", plain, here, plain+1, here, 1, s)
		})
	}
	spoils(blocking, relaxed, func() {
		r.gives(906, "cuStreamIsCapturing", 0, out)
		r.trips(906, "blocking stream", "cuEventRecord", r.event(), 0)
	})
	spoils(s, relaxed, func() {
		r.after(other, s)
		r.trips(903, "another stream", "cuStreamEndCapture", other, out)
	})
	spoils(s, relaxed, func() {
		spoils(other, relaxed, func() { r.trips(902, "merge", "cuStreamWaitEvent", s, r.mark(other), 0) })
	})

	r.trips(1, "bad mode", "cuStreamBeginCapture_v2", s, 3)
	r.trips(900, "cannot capture", "cuStreamBeginCapture_v2", 0, relaxed)
	r.trips(401, "not capturing", "cuStreamEndCapture", s, out)
	r.ok("cuStreamBeginCapture_v2", s, global)
	r.trips(401, "already capturing", "cuStreamBeginCapture_v2", s, relaxed)
	if !r.hip {
		r.trips(401, "is capturing", "cuStreamDestroy_v2", s)
	}
	r.trips(801, "no graph nodes", "cuStreamGetCaptureInfo_v2", s, out, 0, out, 0, 0)
	r.elsewhere(func() { r.use(0); r.trips(908, "another thread", "cuStreamEndCapture", s, out) })
	captured := r.mark(s)
	r.after(other, s)
	r.fill(plain, 1, other)
	r.trips(904, "not joined", "cuStreamEndCapture", s, out)
	recoverStream(s)
	r.trips(907, "has ended", "cuStreamWaitEvent", s, captured, 0)

	r.ok("cuMemFree_v2", plain)
	require.Equal(r.t, plain, r.alloc(4))
	r.trips(1, "freed since", "cuGraphLaunch", graph, s)
}

func breakPoolRules(r *rig) {
	out, a, b, pool := r.words(), r.stream(), r.stream(), r.get("cuMemPoolCreate", r.properties(0))
	r.trips(1, "not pinned", "cuMemPoolCreate", out, r.words())
	r.trips(1, "reserved bytes", "cuMemPoolCreate", out, r.words(1, 1, 0, 1))
	r.trips(1, "default pool", "cuMemPoolDestroy", r.get("cuDeviceGetDefaultMemPool", 0))
	r.trips(1, "cannot set", "cuMemPoolSetAttribute", pool, 5, out)
	r.trips(1, "only be reset", "cuMemPoolSetAttribute", pool, 6, r.words(1))
	r.trips(1, "no live block", "cuMemFreeAsync", r.alloc(1), a)

	block := r.get("cuMemAllocFromPoolAsync", 4, pool, a)
	r.trips(0, "unordered use", "cuMemFreeAsync", block, b)
	r.trips(1, "no live block", "cuMemFreeAsync", block, b)
	r.trips(1, "not allocated", "cuMemsetD8Async", block, 0, 1, b)
	block = r.get("cuMemAllocFromPoolAsync", 8, pool, a)
	r.sync(a)
	r.use(1)
	r.trips(1, "another device's pool", "cuMemsetD8Async", block, 0, 1, 0)
	r.ok("cuMemPoolSetAccess", pool, r.access(1, 3), 1)
	r.fill(block, 1, 0)
}

func breakPageRules(r *rig) {
	out, base, page, s := r.words(), r.reserve(2), r.page(), r.stream()
	r.trips(1, "size 1 is no multiple", "cuMemCreate", out, 1, r.properties(0), 0)
	r.trips(1, "handle types", "cuMemCreate", out, pageSize, r.properties(2), 0)
	r.trips(1, "reserved or unsupported", "cuMemCreate", out, pageSize, r.words(1, 1, 0, 1), 0)
	r.trips(1, "not a device", "cuMemCreate", out, pageSize, r.words(1), 0)
	r.trips(1, "bad option", "cuMemGetAllocationGranularity", out, r.properties(0), 2)
	r.trips(1, "power of two", "cuMemAddressReserve", out, pageSize, 3, 0, 0)
	r.trips(1, "no multiple", "cuMemMap", base+256, pageSize, 0, page, 0)
	r.trips(1, "offset", "cuMemMap", base, pageSize, 1, page, 0)
	r.trips(1, "cannot be mapped as", "cuMemMap", base, 2*pageSize, 0, page, 0)
	r.trips(1, "not reserved", "cuMemMap", base+2*pageSize, pageSize, 0, page, 0)
	r.trips(1, "not mapped", "cuMemsetD8Async", base, 0, 1, s)
	assert.Equal(r.t, 1, r.copy(out, base+2*pageSize, 1))
	r.reported("not mapped")
	r.trips(1, "not created shareable", "cuMemExportToShareableHandle", out, page, 1, 0)
	r.trips(1, "not a descriptor", "cuMemExportToShareableHandle", out, page, 2, 0)

	r.ok("cuMemMap", base, pageSize, 0, page, 0)
	r.trips(1, "already mapped", "cuMemMap", base, pageSize, 0, r.page(), 0)
	r.trips(1, "not granted", "cuMemsetD8Async", base, 0, 1, s)
	r.trips(1, "no access", "cuMemSetAccess", base, pageSize, 0, 0)
	r.trips(1, "access flags", "cuMemSetAccess", base, pageSize, r.access(0, 2), 1)
	r.trips(1, "whole mapping", "cuMemSetAccess", base, 2*pageSize, r.access(0, 3), 1)
	r.mapAt(base+pageSize, r.page())
	r.trips(1, "one call mapped", "cuMemUnmap", base, 2*pageSize)
	r.trips(1, "base and size", "cuMemAddressFree", base, pageSize)
	r.trips(1, "still mapped", "cuMemAddressFree", base, 2*pageSize)
	r.fill(base+pageSize, 1, s)
	r.trips(0, "queued users", "cuMemUnmap", base+pageSize, pageSize)
}

func breakHIPRules(r *rig) {
	out, plain, s := r.words(), r.alloc(100), r.stream()
	r.trips(1, "kind of copy", "hipMemcpyAsync", plain, out, 1, s, 0)
	r.trips(1, "output is NULL", "hipMemGetAddressRange", out, 0, plain)
	r.trips(0, "inside", "hipFree", plain+1)
	assert.Zero(r.t, r.Used(0), "the whole allocation is freed")

	before := r.mark(s)
	r.capture(s, func() {
		r.trips(907, "now capturing", "hipEventQuery", before)
		r.trips(905, "now capturing", "hipStreamWaitEvent", r.stream(), before, 0)
	})
	r.ok("hipStreamDestroy", s)
	require.Equal(r.t, s, r.stream())
	r.trips(709, "outlived", "hipEventQuery", before)

	first, second := r.stream(), r.stream()
	r.capture(s, func() {
		r.after(first, s)
		r.after(second, s)
		r.after(second, first)
		r.trips(0, "still points", "hipStreamDestroy", second)
	})

	base, page := r.reserve(2), r.page()
	r.mapAt(base, page)
	r.trips(1, "mapped elsewhere", "hipMemMap", base+pageSize, pageSize, 0, page, 0)
	r.trips(1, "still mapped", "hipMemRelease", page)
	r.trips(1, "by pointer", "hipMemImportFromShareableHandle", out, 3, 1)
	start(r.t, HIP, Config{Version: 70100000}).trips(1, "by value", "hipMemImportFromShareableHandle", out, out, 1)
	old := start(r.t, HIP, Config{Version: 60241134})
	old.trips(400, "foreign stream", "hipStreamQuery", 1)
	base = old.reserve(2)
	old.mapAt(base, old.page())
	old.mapAt(base+pageSize, old.page())
	old.trips(1, "across mappings", "cuMemsetD8Async", base+pageSize-1, 0, 2, 0)
}

func breakPlatformRules(linux *rig) {
	r := start(linux.t, linux.flavour(), Config{Platform: sim.WSL, Capacity: 1 << 20})
	r.trips(0, "more than is free", "cuMemAlloc_v2", r.words(), 1<<20+1)

	const toHost, toOneStream = 2, 4
	managed, s, other := r.get("cuMemAllocManaged", 8, toHost), r.stream(), r.stream()
	r.trips(1, "not attached", "cuMemsetD8Async", managed, 0, 1, s)
	r.trips(1, "whole managed", "cuStreamAttachMemAsync", s, managed, 4, toOneStream)
	r.trips(1, "bad attach", "cuStreamAttachMemAsync", s, managed, 0, 3)
	r.trips(1, "default stream alone", "cuStreamAttachMemAsync", 0, managed, 0, toOneStream)
	r.ok("cuStreamAttachMemAsync", s, managed, 0, toOneStream)
	r.fill(managed, 1, s)
	r.trips(1, "not attached", "cuMemsetD8Async", managed, 0, 1, other)
}

func breakPitchedRules(r *rig) {
	const host, device, unified = 1, 2, 4 // memory types
	x, y, s := r.alloc(64), r.alloc(64), r.stream()
	rows := func(code int, why string, dst, dstPitch, src, srcPitch uintptr) {
		if r.hip {
			r.trips(code, why, "hipMemcpy2DAsync", dst, dstPitch, src, srcPitch, 8, 2, 4, s)
			return
		}
		shape := r.words(0, 0, unified, 0, src, 0, srcPitch, 0, 0, unified, 0, dst, 0, dstPitch, 8, 2)
		r.trips(code, why, "cuMemcpy2DAsync_v2", shape, s)
	}
	rows(1, "less than the width", x, 7, y, 8)
	rows(1, "too large", x, 8, y, 1<<31)
	rows(1, "leave their allocation", x, 57, y, 8)
	rows(1, "the rows overlap", x, 16, x+9, 16)
	if r.hip {
		r.trips(1, "kind of copy is 3", "hipMemcpy2DAsync", x, 8, y, 8, 8, 2, 3, s)
		return
	}
	shape := r.words(0, 0, host, y, 0, 0, 8, 0, 0, device, 0, x, 0, 8)
	r.trips(1, "not of memory type 1", "cuMemcpy2DAsync_v2", shape, s)
	shape = r.words()
	r.words() // the struct is longer than one block
	r.trips(1, "one whole layer", "cuMemcpy3DPeerAsync", shape, s)
}
