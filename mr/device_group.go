package mr

import (
	"slices"
	"sync"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr/driver"
)

// A deviceGroup is what the open devices of one back end have in common. They share an address space, and two libraries
// that each open the same GPU share its memory, though neither knows of the other's Device.
type deviceGroup struct {
	mu          sync.RWMutex // guards the fields below; no other lock is taken under it
	devices     []*Device
	residencies spans.Map[*Residency] // by address
	reclaimers  []deviceReclaimer     // oldest first
}

var deviceGroups = struct {
	sync.Mutex
	of map[driver.Driver]*deviceGroup
}{of: map[driver.Driver]*deviceGroup{}}

func (d *Device) joinGroup() {
	deviceGroups.Lock()
	defer deviceGroups.Unlock()
	if deviceGroups.of[d.backend] == nil {
		deviceGroups.of[d.backend] = new(deviceGroup)
	}
	d.group = deviceGroups.of[d.backend]
	d.group.mu.Lock()
	defer d.group.mu.Unlock()
	d.group.devices = append(d.group.devices, d)
}

// leaveGroup is called as the device's context goes.
func (d *Device) leaveGroup() {
	deviceGroups.Lock()
	defer deviceGroups.Unlock()
	g := d.group
	g.mu.Lock()
	defer g.mu.Unlock()
	g.reclaimers = slices.DeleteFunc(g.reclaimers, func(r deviceReclaimer) bool { return r.dev == d })
	if g.devices = slices.DeleteFunc(g.devices, func(other *Device) bool { return other == d }); len(g.devices) == 0 {
		delete(deviceGroups.of, d.backend)
	}
}

// withOrdinals returns the references to some of the back end's devices.
func (g *deviceGroup) withOrdinals(ordinals []int) []*Device {
	g.mu.RLock()
	defer g.mu.RUnlock()
	return slices.DeleteFunc(slices.Clone(g.devices), func(d *Device) bool {
		return !slices.Contains(ordinals, d.info.Ordinal)
	})
}
