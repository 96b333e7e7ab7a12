package gpuapi

import (
	"bytes"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr/driver"
)

// A context is what the references to one driver context share.
type context struct {
	lib     *library
	handle  driver.Context
	ordinal int
	info    driver.Info

	lacks                              traits // the features that the device or the library is without
	managed, descriptors, sharedEvents bool
	rdma                               bool // pages are made so that a network card can register them
	maxPitch                           int  // of a pitched copy

	references int  // guarded by Driver.mu
	primary    bool // it is retained here, and not merely adopted; guarded by Driver.mu

	lost      atomic.Pointer[driver.Error] // the sticky error, once there is one
	transfers transfers
}

// deviceContext stands in for the context of a vendor that has only a current device. It is never 0.
func deviceContext(ordinal int) driver.Context { return driver.Context(ordinal + 1) }

// describe returns a context for a device, with no handle yet.
func describe(lib *library, on system, ordinal int) (*context, error) {
	c := &context{lib: lib, ordinal: ordinal, lacks: lib.lacks}
	// HIP's free always waits for the device. CUDA's documents only say that it may, but in practice it does.
	c.info = driver.Info{Ordinal: ordinal, DriverVersion: lib.version.String(), FreeWaits: true}
	c.info.ImportedWaitBlocks = lib.sharedEventsBlock
	err := lib.run(func(t *thread) error {
		if err := c.identify(t); err != nil {
			return err
		}
		return c.findFeatures(t, on)
	})
	return c, err
}

func (c *context) identify(t *thread) error {
	device, text := uintptr(c.ordinal), &t.scratch.text
	if err := t.call(deviceName, address(text), uintptr(len(text)), device); err != nil {
		return err
	}
	if err := t.call(deviceUUID, address(&t.scratch.uuid), device); err != nil {
		return err
	}
	memory, err := t.get(deviceMemory, device)
	name, _, _ := bytes.Cut(text[:], []byte{0})
	c.info.Name, c.info.UUID, c.info.Memory = string(name), t.scratch.uuid, int(memory)
	return err
}

func (c *context) findFeatures(t *thread, on system) (err error) {
	number := func(attribute uintptr) (value uintptr) {
		if attribute == 0 || err != nil {
			return 1
		}
		// A driver calls an attribute invalid if it is older than the feature.
		if value, err = t.get(deviceAttribute, attribute, uintptr(c.ordinal)); codeOf(err) == codeInvalidValue {
			err = nil
		}
		return value
	}
	has := func(attribute uintptr) bool { return number(attribute) != 0 }
	support := func(feature traits, attribute uintptr) driver.Support {
		switch {
		case !has(attribute) || c.lacks&feature != 0:
			c.lacks |= feature
			return driver.Unsupported
		case c.lib.knownFaults:
			return driver.OptIn
		}
		return driver.Supported
	}
	numbers := c.lib.attributes
	c.managed, c.descriptors, c.sharedEvents = has(numbers.managed), has(numbers.descriptors), has(numbers.sharedEvents)
	c.maxPitch = int(uint32(number(numbers.maxPitch)))
	if !has(numbers.concurrentManaged) {
		c.lacks |= advising
		c.info.ExclusiveManaged = true
	}
	c.info.AsyncPools = support(pooling, numbers.pools)
	c.info.Paging = support(paging, numbers.paging)
	c.info.PagesAlias = c.info.Paging == driver.Supported

	wsl := on.wsl()
	windows := wsl || on.goos == "windows"
	// WSL claims the attribute, and then cannot grant access to such a page.
	c.rdma = numbers.rdma != 0 && has(numbers.rdma) && !wsl
	c.info.PagesShareable = c.info.Paging == driver.Supported && c.descriptors && !windows
	c.info.Integrated = has(numbers.integrated)
	if c.info.Overcommits = windows || c.info.Integrated; c.info.Overcommits {
		c.info.Paging = min(c.info.Paging, driver.OptIn) // paging has been reported to hang or fail near the limit
	}
	return err
}

// retain makes c the device's primary context.
func (c *context) retain() error {
	c.primary = true
	if !c.lib.contexts {
		c.handle = deviceContext(c.ordinal)
		return nil
	}
	handle, err := c.lib.get(primaryRetain, uintptr(c.ordinal))
	c.handle = driver.Context(handle)
	return err
}

func (c *context) releasePrimary() error {
	if !c.primary || !c.lib.contexts {
		return nil
	}
	return c.lib.run(func(t *thread) error { return t.cleanUp(primaryRelease, uintptr(c.ordinal)) })
}

// name returns what the vendor's calls know c by: its handle, or its device.
func (c *context) name() uintptr {
	if c.lib.contexts {
		return uintptr(c.handle)
	}
	return uintptr(c.ordinal)
}
