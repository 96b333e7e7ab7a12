package pool_test

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// A hookedDriver lets a test act just before one of the calls that are slow on a real driver. It has no Notifier.
type hookedDriver struct {
	driver.Driver
	mu    sync.Mutex
	hooks map[sim.Call]func()
}

// openHooked opens a device of a hooked simulator, which is checked for leaks when the test ends.
func openHooked(t *testing.T, config sim.Config) (*mr.Device, *sim.GPU, *hookedDriver) {
	gpu := sim.New(config)
	hooked := &hookedDriver{Driver: gpu}
	dev, err := mr.OpenDriver(hooked, 0)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, dev.Close())
		assert.NoError(t, gpu.Err())
		assert.NoError(t, gpu.Leaks())
	})
	return dev, gpu, hooked
}

// once runs hook before the next such call.
func (h *hookedDriver) once(call sim.Call, hook func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.hooks == nil {
		h.hooks = map[sim.Call]func(){}
	}
	h.hooks[call] = hook
}

// stall stops the next such call until resume is called.
func (h *hookedDriver) stall(call sim.Call) (resume func()) {
	resumed := make(chan struct{})
	h.once(call, func() { <-resumed })
	return func() { close(resumed) }
}

func (h *hookedDriver) before(call sim.Call) {
	h.mu.Lock()
	hook := h.hooks[call]
	delete(h.hooks, call)
	h.mu.Unlock()
	if hook != nil {
		hook()
	}
}

func (h *hookedDriver) Open(ordinal int) (driver.Device, error) {
	d, err := h.Driver.Open(ordinal)
	if err != nil {
		return nil, err
	}
	return hookedDevice{d.(simDevice), h}, nil
}

type simDevice interface {
	driver.Device
	driver.Pager
	driver.Capturer
}

type hookedDevice struct {
	simDevice
	hooks *hookedDriver
}

func (d hookedDevice) FreeMemory() (int, error) {
	d.hooks.before(sim.CallFreeMemory)
	return d.simDevice.FreeMemory()
}

func (d hookedDevice) Alloc(kind driver.Kind, size int, flags driver.AllocFlags) (driver.Addr, error) {
	d.hooks.before(sim.CallAlloc)
	return d.simDevice.Alloc(kind, size, flags)
}

func (d hookedDevice) Free(kind driver.Kind, addr driver.Addr) error {
	d.hooks.before(sim.CallFree)
	return d.simDevice.Free(kind, addr)
}

func (d hookedDevice) NewPage(size int, shareable bool) (driver.Page, error) {
	d.hooks.before(sim.CallNewPage)
	return d.simDevice.NewPage(size, shareable)
}

func (d hookedDevice) ReleasePage(page driver.Page) error {
	d.hooks.before(sim.CallReleasePage)
	return d.simDevice.ReleasePage(page)
}

func (d hookedDevice) Map(addr driver.Addr, size int, page driver.Page) error {
	d.hooks.before(sim.CallMap)
	return d.simDevice.Map(addr, size, page)
}

func (d hookedDevice) Grant(addr driver.Addr, size int, ordinals ...int) error {
	d.hooks.before(sim.CallGrant)
	return d.simDevice.Grant(addr, size, ordinals...)
}

func (d hookedDevice) Unmap(addr driver.Addr, size int) error {
	d.hooks.before(sim.CallUnmap)
	return d.simDevice.Unmap(addr, size)
}
