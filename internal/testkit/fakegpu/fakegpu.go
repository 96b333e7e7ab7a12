// Package fakegpu builds and controls a strict fake of the CUDA and HIP driver libraries, for testing the real back
// ends with no GPU. It needs Linux and a C compiler. The fake itself is in the folder c: start at core.h.
//
// A call that breaks a rule of the real driver returns the real error code, and is also kept as a violation.
// Where the real driver is free to choose, the fake picks what is hardest on its caller:
//
//   - Queued work runs only when it is waited for. The first query of an event or stream says "not ready", and later
//     ones run the work, unless it is held.
//   - No free or unmap waits. One is a violation unless the host has seen every user of the memory complete. So is
//     unordered use of the same bytes by two streams, whatever order they run in.
//   - Addresses are aligned to 256 and no more, and are reused at once, as are handles. Device memory faults on the
//     CPU. New memory holds [Junk], as do the outputs of a failed call, and freed host memory holds [Poison].
package fakegpu

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/fstest"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// What memory holds when nobody has written it. In host memory only the first MiB of an allocation is painted.
const (
	Junk   = 0xA5
	Poison = 0xDD
)

const maxDevices = 8

// Config holds the settings that are fixed before the first call.
type Config struct {
	Devices     int         // 0 means 2
	Capacity    int         // bytes on each device; 0 means 4 GiB
	Granularity int         // of virtual memory; 0 means 2 MiB on CUDA and 4 KiB on HIP
	Version     int         // in the vendor's encoding; 0 means 12090 or 60342134. HIP's quirks follow it
	InitResult  int         // what init returns; 34 imitates CUDA's stub, and 100 a machine with no device
	NoPeers     bool        // the devices cannot reach each other
	Attributes  map[int]int // device attributes to override, by this flavour's numbers
	Hidden      []string    // symbols that the library does not export

	// Platform is the kind of machine. On all but Linux, taking more memory than is free succeeds and is a violation.
	Platform sim.Platform
	Flaw     Flaw
}

// A Flaw is a fault that no known driver has, planted to show that the GPU check would find it.
type Flaw int

// The flaws, in the order of core.h.
const (
	KeepsMemory        Flaw = iota + 1 // freed memory is never free again
	Spills                             // a full device grants more
	WrongRefusal                       // a full device answers with an unknown error
	ShortCopy                          // a copy takes its size modulo 4 GiB
	ShortFill                          // so does a fill
	HidesFailedCapture                 // a capture that has failed gives a graph
	LateEvents                         // a query sees an event complete 16 ms late
	Misaligns                          // allocations are aligned to 128
	HastyPool                          // the driver's pool gives one stream's free to another without a wait
	CannotHold                         // a stream cannot wait for a word in memory
	CopiesPadding                      // a pitched copy takes the padding along
)

func (c Config) settings() map[string]int {
	return map[string]int{
		"devices": c.Devices, "capacity": c.Capacity, "granularity": c.Granularity, "version": c.Version,
		"init_result": c.InitResult, "no_peers": bit(c.NoPeers), "platform": int(c.Platform), "flaw": int(c.Flaw),
	}
}

// Env returns the variable that gives these settings, bar Attributes and Hidden, to the fake in another process.
func (c Config) Env() string {
	var pairs []string
	for name, value := range c.settings() {
		if value != 0 {
			pairs = append(pairs, fmt.Sprintf("%s=%d", name, value))
		}
	}
	return "FAKEGPU=" + strings.Join(pairs, ",")
}

// A GPU is one loaded copy of the fake, with its own state. Its methods are safe on any goroutine, and none but
// [GPU.Call] counts as a driver call.
type GPU struct {
	path   string
	symbol func(name string) (uintptr, error)
}

// Load gives a test a private fake with the default settings. When the test ends, it fails unless [GPU.Check] passes.
// Load skips the test if there is no C compiler.
func Load(t testing.TB, f Flavour) *GPU {
	t.Helper()
	return LoadWith(t, f, Config{})
}

// LoadWith is [Load] with settings.
func LoadWith(t testing.TB, f Flavour, c Config) *GPU {
	t.Helper()
	g, err := configure(f.library().Private(t), c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := g.Close(); err != nil {
			t.Error(err)
		}
	})
	return g
}

// New writes a fake to a path that this process has not loaded before, and loads it. The caller closes it.
func New(path string, f Flavour, c Config) (*GPU, error) {
	if err := f.WriteFile(path); err != nil {
		return nil, err
	}
	return configure(path, c)
}

// Attach controls the fake at path, which is the same copy that a back end in this process gets from that path.
// A child process given [GPU.Path] has a fresh fake with the default settings, bar the hidden symbols.
func Attach(path string) (*GPU, error) {
	symbol, err := load(path)
	if err != nil {
		return nil, err
	}
	if _, err := symbol("fake_set"); err != nil {
		return nil, fmt.Errorf("fakegpu: not a fake driver: %w", err)
	}
	g := &GPU{path, symbol}
	g.set("quiet", 1)
	return g, nil
}

func configure(path string, c Config) (*GPU, error) {
	if c.Devices < 0 || c.Devices > maxDevices || c.Capacity < 0 || c.Granularity&(c.Granularity-1) != 0 {
		return nil, fmt.Errorf("fakegpu: bad settings %+v", c)
	}
	if err := hide(path, c.Hidden); err != nil {
		return nil, err
	}
	g, err := Attach(path)
	if err != nil {
		return nil, err
	}
	for name, value := range c.settings() {
		if value != 0 {
			g.set(name, value)
		}
	}
	for number, value := range c.Attributes {
		if g.call("fake_set_attribute", uintptr(number), uintptr(value)) == 0 {
			return nil, fmt.Errorf("fakegpu: no device attribute %d", number)
		}
	}
	return g, nil
}

// Path returns the library's file, for a back end to load.
func (g *GPU) Path() string { return g.path }

// Hold queues work on a stream that lasts until release is called. Stream 0 is the default stream of device 0, or of
// the thread's context if it has one.
func (g *GPU) Hold(s driver.Stream) (release func()) {
	hold := g.call("fake_hold", uintptr(s))
	return sync.OnceFunc(func() { g.call("fake_release", uintptr(hold)) })
}

// Run runs all queued work that is not held. The host has still not seen it complete.
func (g *GPU) Run() { g.call("fake_run") }

// Calls returns the number of driver calls so far, including those that switch the thread's context.
func (g *GPU) Calls() int { return g.CallsTo("") }

// CallsTo returns the number of calls so far to one symbol, such as "cuMemAlloc_v2" or "hipMalloc".
func (g *GPU) CallsTo(symbol string) int { return g.callNamed("fake_calls", symbol) }

// Used returns the bytes of a device's memory that are taken: by plain allocations, pages and the driver's pools.
func (g *GPU) Used(ordinal int) int { return g.callNamed("fake_get", "used", ordinal) }

// RDMAPages returns the number of live pages that a network card could register.
func (g *GPU) RDMAPages() int { return g.callNamed("fake_get", "rdma_pages", 0) }

// System returns the operating system that goes with the fake's platform: its name in Go, and its root folder.
func (g *GPU) System() (goos string, root fstest.MapFS) {
	switch sim.Platform(g.callNamed("fake_get", "platform", 0)) {
	case sim.Windows:
		return "windows", fstest.MapFS{}
	case sim.WSL:
		return "linux", fstest.MapFS{"dev/dxg": {}}
	}
	return "linux", fstest.MapFS{}
}

// SetCapacity changes each device's memory, as another process's allocations would. After init it can grow only to
// about twice what it was then.
func (g *GPU) SetCapacity(bytes int) { g.set("capacity", bytes) }

// A Fault makes one call fail and have no effect.
type Fault struct {
	// Call is the symbol to count. Empty means all but those that get or set the thread's context or capture mode,
	// whose failure nobody could undo.
	Call   string
	Nth    int  // which of those calls from now on fails; 0 means the first
	Code   int  // 0 means out of memory (2), or an illegal address (700) if the fault is sticky
	Sticky bool // every later call returns the code too, and no more work runs
}

// Fail arms a fault, in place of any that has not struck yet.
func (g *GPU) Fail(f Fault) {
	const outOfMemory, illegalAddress = 2, 700
	if f.Code == 0 {
		f.Code = outOfMemory
		if f.Sticky {
			f.Code = illegalAddress
		}
	}
	g.callNamed("fake_fail", f.Call, max(f.Nth, 1), f.Code, bit(f.Sticky))
}

// Disarm withdraws the fault, and reports whether it had yet to strike. It does not undo a sticky one.
func (g *GPU) Disarm() (pending bool) {
	pending = g.callNamed("fake_get", "fault_pending", 0) != 0
	g.callNamed("fake_fail", "", 0, 0, 0)
	return pending
}

// TakeViolations returns the rules broken so far, each as "symbol: what was wrong", and forgets them.
func (g *GPU) TakeViolations() []string { return g.lines("fake_take_violations") }

// Leaks counts what has not been given back, under names such as "device memory", "stream", "event", "page",
// "context" and "thread state". A kind with nothing left is absent.
func (g *GPU) Leaks() map[string]int {
	leaks := map[string]int{}
	for _, line := range g.lines("fake_leaks") {
		count, name, _ := strings.Cut(line, " ")
		leaks[name], _ = strconv.Atoi(count)
	}
	return leaks
}

// Check takes the violations and reports them and the leaks. After a sticky fault nothing can be given back, so
// nothing counts as leaked.
func (g *GPU) Check() error {
	var problems []error
	for _, violation := range g.TakeViolations() {
		problems = append(problems, fmt.Errorf("fakegpu: violation: %s", violation))
	}
	if leaks := g.Leaks(); len(leaks) > 0 && g.callNamed("fake_get", "lost", 0) == 0 {
		problems = append(problems, fmt.Errorf("fakegpu: not given back: %v", leaks))
	}
	return errors.Join(problems...)
}

// Close returns the result of [GPU.Check] and unmaps the fake's memory. Later driver calls return 4, as they do while
// a real driver shuts down. A test that leaks on purpose calls it early; repeating it is harmless.
func (g *GPU) Close() error {
	defer g.call("fake_close")
	return g.Check()
}

// Call calls the driver directly, as another library in the process would, and returns its code. It panics if there
// is no such symbol. Convert pointers in the argument list itself: uintptr(unsafe.Pointer(&v)).
//
//go:uintptrescapes
func (g *GPU) Call(symbol string, args ...uintptr) int { return int(int32(g.call(symbol, args...))) }

//go:uintptrescapes
func (g *GPU) call(symbol string, args ...uintptr) int {
	function, err := g.symbol(symbol)
	if err != nil {
		panic(err)
	}
	result, _, _ := purego.SyscallN(function, args...)
	return int(result)
}

// callNamed calls a control function that takes a string and up to three numbers.
func (g *GPU) callNamed(symbol, name string, numbers ...int) int {
	var n [3]int
	copy(n[:], numbers)
	text := append([]byte(name), 0)
	return g.call(symbol, uintptr(unsafe.Pointer(&text[0])), uintptr(n[0]), uintptr(n[1]), uintptr(n[2]))
}

func (g *GPU) set(name string, value int) { g.callNamed("fake_set", name, value) }

func (g *GPU) lines(symbol string) []string {
	text := make([]byte, 64<<10) // more than the fake keeps
	size := g.call(symbol, uintptr(unsafe.Pointer(&text[0])), uintptr(len(text)))
	if size == 0 {
		return nil
	}
	return strings.Split(string(text[:size-1]), "\n")
}

func bit(b bool) int {
	if b {
		return 1
	}
	return 0
}
