// Package lineup lists the resources that the command and the benchmarks compare, and replays traces on them.
package lineup

import (
	"fmt"
	"io"
	"strings"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pool"
)

// Memory is a resource of device memory.
type Memory = mr.MemoryResource[device.Ptr]

// A Resource is a way to build a resource, with default options.
type Resource struct {
	Name  string
	About string
	// Pooled says that this library places the blocks. How a real driver places them, the simulator cannot tell.
	Pooled bool
	// Open builds it with a cap of maxSize bytes, or none for 0. The caller closes it.
	Open func(dev *mr.Device, maxSize int) (Memory, io.Closer, error)
}

// All has the resources, from the plainest to the most complete.
var All = []Resource{
	{"direct", "one driver call for each block", false, openDirect},
	{"async", "the driver's own stream-ordered pool", false, openAsync},
	{"pool", "a pool over chunks", true, openPool},
	{"paged", "a pool over virtual memory", true, openPaged},
	{"caching", "the ready-made stack", true, openCaching},
}

// Names returns the name of each resource.
func Names() []string {
	names := make([]string, len(All))
	for i, r := range All {
		names[i] = r.Name
	}
	return names
}

// Named returns the resource with a name.
func Named(name string) (Resource, error) {
	for _, r := range All {
		if r.Name == name {
			return r, nil
		}
	}
	return Resource{}, fmt.Errorf("unknown resource %q; try %s", name, strings.Join(Names(), ", "))
}

func openDirect(dev *mr.Device, maxSize int) (Memory, io.Closer, error) {
	return limited(device.New(dev), maxSize), io.NopCloser(nil), nil
}

func openAsync(dev *mr.Device, maxSize int) (Memory, io.Closer, error) {
	r, err := device.NewAsync(dev, device.AsyncOptions{})
	return limited(r, maxSize), r, err
}

func openPool(dev *mr.Device, maxSize int) (Memory, io.Closer, error) {
	r, err := pool.New(device.New(dev), pool.Options{MaxSize: maxSize})
	return r, r, err
}

func openPaged(dev *mr.Device, maxSize int) (Memory, io.Closer, error) {
	r, err := pool.NewPaged(dev, pool.Options{MaxSize: maxSize})
	return r, r, err
}

func openCaching(dev *mr.Device, maxSize int) (Memory, io.Closer, error) {
	r, err := caching.New(dev, caching.Options{Device: pool.Options{MaxSize: maxSize}})
	return r, r, err
}

func limited(r Memory, maxSize int) Memory {
	if maxSize == 0 {
		return r
	}
	return adapt.Limit(r, maxSize)
}
