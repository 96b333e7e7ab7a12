// Package sim is a GPU in pure Go, for testing code that manages GPU memory.
//
// Importing it registers the back end "sim": one device of 80 GiB, shared by the process. [New] makes a private
// simulator, and package mrtest gives one to a test in a single call.
//
// Device memory is sparse, so its capacity may exceed the host's. Managed and pinned memory is real host memory,
// though on Linux pinned memory costs little while it holds only fills and copies of unwritten memory.
// Streams run behind the caller, and [GPU.Hold] stops one for as long as a test likes. As on real drivers, new
// memory holds junk, and addresses and handles are reused at once. Unlike them, the simulator is strict: it refuses
// what a driver leaves undefined, and remembers it for [GPU.Err].
//
// # Races
//
// With [Config.Races], the simulator tracks what is ordered before what. Work is ordered by its stream, by waits on
// events, and by the program having waited for it or found it complete. Each use of memory is judged when it is
// queued, by that order alone, so a missing wait is reported however the streams happen to run. What the library sees
// or waits for in its own housekeeping orders only the reuse of memory. All goroutines count as one host.
//
// Pools and arenas tell the detector of their blocks, so it also finds uses out of bounds, after a free, and of bytes
// that nobody wrote. Queued work then uses a copy of host-visible memory: what it writes reaches the CPU only once the
// program has waited, and a store by the CPU before that is reported.
package sim

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr/driver"
)

const (
	name               = "sim"
	defaultCapacity    = 80 << 30
	defaultGranularity = 2 << 20
	maxDevices         = 64 // sets of devices are the bits of a word
)

func init() { driver.Register(New(Config{})) }

// Config describes a simulator. The zero value is one device of 80 GiB with every feature.
type Config struct {
	Devices     int  // how many, at most 64; 0 means 1
	Capacity    int  // bytes of each device; 0 means 80 GiB
	Granularity int  // size of the smallest page, a power of two; 0 means 2 MiB
	Races       bool // detect races and misuse of blocks, and name call sites in reports of leaks

	Platform Platform // the kind of machine; the zero value is a card of its own under Linux

	FreeWaits    bool // Free waits for every stream of the device, as on CUDA and HIP
	NoPageAlias  bool // a page cannot be mapped at two addresses, as on HIP
	OptIn        bool // paging and async pools are [driver.OptIn], as on HIP
	NoPaging     bool // there is no virtual memory
	NoAsyncPools bool // the driver has no stream-ordered pools
	NoPeers      bool // devices are not linked
}

func (c Config) validate() error {
	switch {
	case c.Devices < 0 || c.Devices > maxDevices:
		return fmt.Errorf("sim: %w: Devices is %d, not 1 to %d", driver.ErrNoDevice, c.Devices, maxDevices)
	case c.Capacity < 0:
		return fmt.Errorf("sim: %w: Capacity is %d", driver.ErrNoDevice, c.Capacity)
	case !powerOfTwo(c.Granularity):
		return fmt.Errorf("sim: %w: Granularity is %d, not a power of two", driver.ErrNoDevice, c.Granularity)
	case c.Platform >= numPlatforms:
		return fmt.Errorf("sim: %w: Platform is %d, not Linux, Windows, WSL or Integrated", driver.ErrNoDevice, c.Platform)
	}
	return nil
}

func (c Config) support(absent bool) driver.Support {
	switch {
	case absent:
		return driver.Unsupported
	case c.OptIn:
		return driver.OptIn
	}
	return driver.Supported
}

// A GPU is a simulated back end, made by [New]. Its methods may be called from any goroutine.
type GPU struct {
	config  Config
	invalid error // what is wrong with config
	devices []*physicalDevice

	// moving is locked, under mu, to move the bytes of managed memory, and read-locked by work that runs without mu.
	moving sync.RWMutex
	tiles  tiles

	mu       sync.Mutex // guards what follows, and all that it points to
	call     Call       // the call being served
	counts   [numCalls]int
	faults   []*armedFault
	findings findings
	current  map[string]*physicalDevice // by goroutine, inside Do
	roles    map[uintptr]role           // by program counter
	epoch    int                        // counts the program's waits for a whole device

	regions                    spans.Map[*region] // all addresses that work can use
	reservations               spans.Map[origin]
	plain, reserved, importing addressSpace
	hostBytes                  int
	freed                      freeLog
	watched                    spans.Map[[]*watchedBlock] // at each address, a chunk before the block within it
	blocksMade                 int                        // counts the watched blocks
	unsettled                  map[*stream]*streamUses    // the uses of host memory that have not settled

	streams table[driver.Stream, *stream]
	events  table[driver.Event, *event]
	pools   table[driver.Pool, *pool]
	pages   table[driver.Page, *page]
	graphs  table[driver.Graph, *graph]
	holds   map[*marker]*stream
	busy    map[*stream]struct{}
	notices map[*marker]struct{} // the markers whose notice channel is still open
}

// A physicalDevice is one simulated device, with the state that all open references to it share.
type physicalDevice struct {
	info          driver.Info
	epoch         *int // points to GPU.epoch
	references    int
	used, peak    int
	peers         deviceSet
	defaultStream *stream
	destroyedWork clock // the work of destroyed streams, if Free waits for it
	defaultPool   driver.Pool
	lossFault     *armedFault // the fault that lost the device; nil unless it is lost now
	wasLost       bool        // it has been lost at some time, so its objects could not be freed
}

type deviceSet uint64

func (pd *physicalDevice) bit() deviceSet { return 1 << pd.info.Ordinal }

func (pd *physicalDevice) free() int { return max(pd.info.Memory-pd.used, 0) }

// New returns a private simulator. If the configuration is bad, opening a device says why.
func New(c Config) *GPU {
	c.Devices = cmp.Or(c.Devices, 1)
	c.Capacity = cmp.Or(c.Capacity, defaultCapacity)
	c.Granularity = cmp.Or(c.Granularity, defaultGranularity)
	g := &GPU{
		config: c, invalid: c.validate(),
		current: map[string]*physicalDevice{}, busy: map[*stream]struct{}{},
		holds: map[*marker]*stream{}, notices: map[*marker]struct{}{}, roles: map[uintptr]role{},
		unsettled: map[*stream]*streamUses{},
	}
	if g.invalid != nil {
		return g
	}
	g.plain.give(plainStart, importStart)
	g.reserved.give(reservedStart, reservedEnd)
	g.importing.give(importStart, importEnd)
	for ordinal := range c.Devices {
		pd := &physicalDevice{epoch: &g.epoch, info: driver.Info{
			Name: "Simulated GPU", Ordinal: ordinal, UUID: [16]byte{'s', 'i', 'm', 15: byte(ordinal)},
			DriverVersion: "1.0", Memory: c.Capacity, Context: newContextHandle(),
			FreeWaits: c.FreeWaits, PagesAlias: !c.NoPageAlias,
			Paging: c.support(c.NoPaging), AsyncPools: c.support(c.NoAsyncPools),
		}}
		c.Platform.describe(&pd.info)
		pd.defaultStream = &stream{origin: origin{physical: pd}}
		g.devices = append(g.devices, pd)
	}
	return g
}

// Name returns "sim".
func (g *GPU) Name() string { return name }

// Count returns the number of devices.
func (g *GPU) Count() (int, error) {
	return serveGPU(g, CallCount, func() (int, error) { return len(g.devices), nil })
}

// Open returns a new reference to a device. It has every optional interface of package driver.
func (g *GPU) Open(ordinal int) (driver.Device, error) {
	return serveGPU(g, CallOpen, func() (driver.Device, error) {
		pd, err := g.deviceAt(ordinal)
		if err != nil {
			return nil, err
		}
		pd.references++
		return &device{gpu: g, physical: pd}, nil
	})
}

// Active reports whether a device is open.
func (g *GPU) Active(ordinal int) (bool, error) {
	return serveGPU(g, CallActive, func() (bool, error) {
		pd, err := g.deviceAt(ordinal)
		return err == nil && pd.references > 0, err
	})
}

// Pinned reports whether addr lies in pinned or registered memory.
func (g *GPU) Pinned(addr driver.Addr) bool {
	pinned, err := serveGPU(g, CallPinned, func() (bool, error) {
		r := g.regionAt(addr)
		return r != nil && (r.source == fromPinned || r.source == fromRegister), nil
	})
	return err == nil && pinned
}

// Current returns the context of the device whose Do the caller is in.
func (g *GPU) Current() (driver.Context, error) {
	return serveGPU(g, CallCurrent, func() (driver.Context, error) {
		if pd := g.current[goroutineID()]; pd != nil {
			return pd.info.Context, nil
		}
		return 0, g.refuse(driver.ErrNoDevice, "this thread has no context")
	})
}

// Adopt opens the device of a context that someone else keeps open.
func (g *GPU) Adopt(context driver.Context) (driver.Device, error) {
	return serveGPU(g, CallAdopt, func() (driver.Device, error) {
		for _, pd := range g.devices {
			if pd.info.Context == context && pd.references > 0 {
				return &device{gpu: g, physical: pd, adopted: true}, nil
			}
		}
		return nil, g.refuse(driver.ErrNoDevice, "%#x is no open context", context)
	})
}

func (g *GPU) deviceAt(ordinal int) (*physicalDevice, error) {
	if ordinal < 0 || ordinal >= len(g.devices) {
		return nil, g.refuse(driver.ErrNoDevice, "no device %d among %d", ordinal, len(g.devices))
	}
	return g.devices[ordinal], nil
}

func powerOfTwo(n int) bool { return n > 0 && n&(n-1) == 0 }
