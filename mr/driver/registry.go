package driver

import (
	"fmt"
	"maps"
	"slices"
	"sync"
)

var registry = struct {
	sync.Mutex
	byName map[string]Driver
}{byName: map[string]Driver{}}

// Register makes a back end available to mr.Open. Call it from init, and load nothing until first use.
// Like database/sql, it panics if the name is taken: that is a fault in how the program was put together.
func Register(d Driver) {
	name := d.Name()
	registry.Lock()
	defer registry.Unlock()
	if _, taken := registry.byName[name]; taken {
		panic(fmt.Sprintf("driver: back end %q is registered twice", name))
	}
	registry.byName[name] = d
}

// Lookup returns the back end registered under name.
func Lookup(name string) (Driver, bool) {
	registry.Lock()
	defer registry.Unlock()
	d, ok := registry.byName[name]
	return d, ok
}

// Names lists the registered back ends in alphabetical order.
func Names() []string {
	registry.Lock()
	defer registry.Unlock()
	return slices.Sorted(maps.Keys(registry.byName))
}
