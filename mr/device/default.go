package device

import (
	"maps"
	"sync"

	"github.com/gpumr/gpumr/mr"
)

var defaults = struct {
	sync.Mutex
	of map[*mr.Device]mr.MemoryResource[Ptr]
}{of: map[*mr.Device]mr.MemoryResource[Ptr]{}}

// Default returns the resource for code that is given dev and no resource. At first it is one from [New].
// Keep the result for the free: the default may have changed by then.
func Default(dev *mr.Device) mr.MemoryResource[Ptr] {
	defaults.Lock()
	defer defaults.Unlock()
	return defaultOf(dev)
}

// SetDefault makes r the default of dev, and returns the one before. Nil restores the plain resource.
func SetDefault(dev *mr.Device, r mr.MemoryResource[Ptr]) (previous mr.MemoryResource[Ptr]) {
	defaults.Lock()
	defer defaults.Unlock()
	previous = defaultOf(dev)
	defaults.of[dev] = r
	return previous
}

func defaultOf(dev *mr.Device) mr.MemoryResource[Ptr] {
	if defaults.of[dev] == nil {
		maps.DeleteFunc(defaults.of, func(known *mr.Device, _ mr.MemoryResource[Ptr]) bool { return known.Closed() })
		defaults.of[dev] = New(dev)
	}
	return defaults.of[dev]
}
