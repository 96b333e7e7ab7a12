package trace

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// A deviceActivity is what a source has on one device.
type deviceActivity struct {
	allocations int
	ranOut      bool // a request failed there
}

// chooseDevice sets the trace's devices, given each that has any data. Unless one is wanted, it takes the busiest of
// those that ran out of memory, or the busiest of all if none did. It warns of failures that the
// trace will lack.
func (b *builder) chooseDevice(activity map[int]deviceActivity, wanted *int) error {
	t := b.t
	t.Devices = slices.Sorted(maps.Keys(activity))
	ranOut := slices.DeleteFunc(slices.Clone(t.Devices), func(device int) bool { return !activity[device].ranOut })
	byAllocations := func(x, y int) int { return cmp.Compare(activity[x].allocations, activity[y].allocations) }
	switch {
	case wanted != nil:
		if t.Device = *wanted; !slices.Contains(t.Devices, t.Device) {
			return fmt.Errorf("there is no data for device %d, only for %v", t.Device, t.Devices)
		}
	case len(ranOut) > 0:
		if t.Device = slices.MaxFunc(ranOut, byAllocations); len(t.Devices) > 1 {
			b.warn(0, fmt.Sprintf("device %d was taken because it ran out of memory", t.Device))
		}
	case len(t.Devices) > 0:
		t.Device = slices.MaxFunc(t.Devices, byAllocations)
	}
	if others := slices.DeleteFunc(ranOut, func(device int) bool { return device == t.Device }); len(others) > 0 {
		b.warn(0, fmt.Sprintf("memory ran out on other devices than %d, which are left out: %v", t.Device, others))
	}
	return nil
}
