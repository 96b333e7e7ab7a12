//go:build linux

package fakegpu

import (
	"encoding/binary"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/hostmem"
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
)

const (
	pageSize    = 2 << 20
	notReady    = 600
	scratchSize = 1 << 20

	global, threadLocal, relaxed = 0, 1, 2 // capture modes
)

// hipNames gives the HIP name of each CUDA call that takes the same arguments.
var hipNames = func() map[string]string {
	text, _ := sources.ReadFile("c/hip_names.h")
	names := map[string]string{}
	for _, match := range regexp.MustCompile(`#define (\w+) (\w+)`).FindAllStringSubmatch(string(text), -1) {
		names[match[1]] = match[2]
	}
	return names
}()

// tripped holds every violation that a test has asked for.
var tripped []string

// A rig calls a fake directly, by CUDA's names, from one thread. What it passes by pointer lies outside Go's heap.
type rig struct {
	*GPU
	t       *testing.T
	hip     bool
	scratch []byte
}

// bare returns a rig whose driver is not initialised. It may leak, but every violation must be expected.
func bare(t *testing.T, f Flavour, c Config) *rig {
	g, err := configure(f.library().Private(t), c)
	require.NoError(t, err)
	scratch, err := hostmem.Map(scratchSize)
	require.NoError(t, err)
	runtime.LockOSThread()
	t.Cleanup(func() {
		assert.Empty(t, g.TakeViolations())
		_ = g.Close()
		assert.NoError(t, hostmem.Unmap(scratch, scratchSize))
	})
	return &rig{g, t, f == HIP, raw.Slice[byte](scratch, scratchSize)}
}

// start returns a rig with device 0 current.
func start(t *testing.T, f Flavour, c Config) *rig {
	r := bare(t, f, c)
	r.ok("cuInit", 0)
	r.use(0)
	return r
}

func (r *rig) code(name string, args ...uintptr) int {
	if other := hipNames[name]; r.hip && other != "" {
		name = other
	}
	return r.Call(name, args...)
}

// gives requires a call to return a code and break no rule.
func (r *rig) gives(code int, name string, args ...uintptr) {
	r.t.Helper()
	got := r.code(name, args...)
	require.Empty(r.t, r.TakeViolations())
	require.Equal(r.t, code, got, name)
}

func (r *rig) ok(name string, args ...uintptr) {
	r.t.Helper()
	r.gives(0, name, args...)
}

// trips requires a call to return a code and be reported.
func (r *rig) trips(code int, why, name string, args ...uintptr) {
	r.t.Helper()
	assert.Equal(r.t, code, r.code(name, args...), name)
	r.reported(why)
}

func (r *rig) reported(why string) {
	r.t.Helper()
	violations := r.TakeViolations()
	tripped = append(tripped, violations...)
	require.Contains(r.t, strings.Join(violations, "\n"), why)
}

// words returns the address of some 64-bit words, with room after them for any struct.
func (r *rig) words(values ...uintptr) uintptr {
	const room = 128
	block := r.scratch[:room]
	r.scratch = r.scratch[room:]
	for i, value := range values {
		binary.NativeEndian.PutUint64(block[8*i:], uint64(value))
	}
	return uintptr(unsafe.Pointer(&block[0]))
}

func (r *rig) text(s string) uintptr {
	at := r.words()
	copy(bytesAt(at, len(s)), s)
	return at
}

func bytesAt(at uintptr, n int) []byte { return raw.Slice[byte](at, n) }
func wordAt(at uintptr) uintptr        { return raw.Slice[uintptr](at, 1)[0] }
func intAt(at uintptr) int             { return int(raw.Slice[int32](at, 1)[0]) }

// get returns the output of a call that has it first.
func (r *rig) get(name string, args ...uintptr) uintptr {
	r.t.Helper()
	out := r.words()
	r.ok(name, append([]uintptr{out}, args...)...)
	return wordAt(out)
}

// use makes a device current, and returns what names it in a call between peers.
func (r *rig) use(device uintptr) uintptr {
	if r.hip {
		r.ok("hipSetDevice", device)
		return device
	}
	context := r.get("cuDevicePrimaryCtxRetain", device)
	r.ok("cuCtxSetCurrent", context)
	return context
}

// elsewhere runs f on another thread.
func (r *rig) elsewhere(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		f()
	}()
	<-done
}

func (r *rig) alloc(size uintptr) uintptr  { return r.get("cuMemAlloc_v2", size) }
func (r *rig) pinned(size uintptr) uintptr { return r.get("cuMemHostAlloc", size, 3) }
func (r *rig) stream() uintptr             { return r.get("cuStreamCreateWithPriority", 1, 0) }
func (r *rig) event() uintptr              { return r.get("cuEventCreate", 2) }
func (r *rig) hold(s uintptr) func()       { return r.Hold(driver.Stream(s)) }
func (r *rig) sync(s uintptr)              { r.ok("cuStreamSynchronize", s) }

func (r *rig) fill(at, value, s uintptr) {
	r.t.Helper()
	r.ok("cuMemsetD8Async", at, value, 4, s)
}

// mark returns a new event recorded on s.
func (r *rig) mark(s uintptr) uintptr {
	e := r.event()
	r.ok("cuEventRecord", e, s)
	return e
}

// after orders later work on s behind the work on first.
func (r *rig) after(s, first uintptr) { r.ok("cuStreamWaitEvent", s, r.mark(first), 0) }

func (r *rig) copy(dst, src, size uintptr) int {
	if r.hip {
		return r.code("hipMemcpy", dst, src, size, 4)
	}
	return r.code("cuMemcpy", dst, src, size)
}

func (r *rig) read(at uintptr) byte {
	out := r.words()
	require.Zero(r.t, r.copy(out, at, 1))
	return bytesAt(out, 1)[0]
}

// properties describes pages or a pool on device 0.
func (r *rig) properties(handleTypes uintptr) uintptr { return r.words(1|handleTypes<<32, 1) }
func (r *rig) access(device, flags uintptr) uintptr   { return r.words(1|device<<32, flags) }
func (r *rig) reserve(pages uintptr) uintptr {
	return r.get("cuMemAddressReserve", pages*pageSize, 0, 0, 0)
}
func (r *rig) page() uintptr { return r.get("cuMemCreate", pageSize, r.properties(0), 0) }

func (r *rig) mapAt(at, page uintptr) {
	r.ok("cuMemMap", at, pageSize, 0, page, 0)
	r.ok("cuMemSetAccess", at, pageSize, r.access(0, 3), 1)
}

// kernel returns the fake's one kernel.
func (r *rig) kernel() uintptr {
	module := r.get("cuModuleLoadData", r.text(".version 7.0 .entry spin_then_store"))
	return r.get("cuModuleGetFunction", module, r.text("spin_then_store"))
}

func (r *rig) launch(kernel, s, dst, value, nanoseconds, gate uintptr) int {
	args := r.words(r.words(dst), r.words(value), r.words(nanoseconds), r.words(gate))
	return r.code("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, s, args, 0)
}

// capture returns an executable graph of what work queues on s.
func (r *rig) capture(s uintptr, work func()) uintptr {
	r.ok("cuStreamBeginCapture_v2", s, relaxed)
	work()
	graph := r.words()
	r.ok("cuStreamEndCapture", s, graph)
	return r.get("cuGraphInstantiateWithFlags", wordAt(graph), 0)
}

func (r *rig) symbol(name string) uintptr {
	if other := hipNames[name]; r.hip && other != "" {
		name = other
	}
	function, err := r.GPU.symbol(name)
	require.NoError(r.t, err)
	return function
}

// A token is an IPC handle, which is passed by value.
type token struct{ Bytes [64]byte }

func (r *rig) export(name string, object uintptr) (t token) {
	at := r.words()
	r.ok(name, at, object)
	copy(t.Bytes[:], bytesAt(at, len(t.Bytes)))
	return t
}

func (r *rig) open(name string, t token, flags uint32) (object uintptr, code int) {
	var function func(out uintptr, t token, flags uint32) int32
	purego.RegisterFunc(&function, r.symbol(name))
	out := r.words()
	code = int(function(out, t, flags))
	return wordAt(out), code
}

func bothFlavours(t *testing.T, test func(r *rig)) {
	for _, f := range Flavours() {
		t.Run(string(f), func(t *testing.T) { test(start(t, f, Config{})) })
	}
}
