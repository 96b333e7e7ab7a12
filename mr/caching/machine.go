package caching

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// A Machine has an allocator for each device of a back end, and one of pinned memory that serves them all.
type Machine struct {
	config config
	home   *mr.Device // the first to be opened; it pins the memory
	count  int
	pinned *Allocator[pinned.Ptr]

	mu      sync.Mutex // guards the fields below
	devices map[int]*Allocator[device.Ptr]
	closed  bool
}

// Open returns the allocators for the back end of the device that a spec names, as for [mr.Open]: "gpu", "gpu,sim",
// "cuda:1" and so on. It opens that device at once, and each other when it is first asked for.
func Open(spec string, opts Options) (*Machine, error) {
	return open(opts, func() (*mr.Device, error) { return mr.Open(spec) })
}

// OpenDriver is [Open] for a back end that need not be registered, such as a private simulator.
func OpenDriver(backend driver.Driver, opts Options) (*Machine, error) {
	return open(opts, func() (*mr.Device, error) { return mr.OpenDriver(backend, 0) })
}

func open(opts Options, openHome func() (*mr.Device, error)) (_ *Machine, err error) {
	m := &Machine{devices: map[int]*Allocator[device.Ptr]{}}
	if m.config, err = configure(opts); err != nil {
		return nil, err
	}
	if m.home, err = openHome(); err != nil {
		return nil, err
	}
	if err = m.start(); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (m *Machine) start() (err error) {
	if m.count, err = m.home.Backend().Count(); err != nil {
		return err
	}
	p, err := pool.New(pinned.New(m.home), m.config.Pinned)
	cache, err := poolStore("chunks", p, err)
	if err != nil {
		return fmt.Errorf("the pinned pool: %w", err)
	}
	m.pinned = compose(cache, m.config.Pinned, pinned.New(m.home), m.config.neverOn)
	_, err = m.Allocator(m.home.Info().Ordinal)     // so that bad options show now
	m.config.Logger = slog.New(slog.DiscardHandler) // the other devices' notices would be the same
	return err
}

// Count returns the number of devices.
func (m *Machine) Count() int { return m.count }

// Pinned returns the allocator of pinned memory.
func (m *Machine) Pinned() *Allocator[pinned.Ptr] { return m.pinned }

// Allocator returns the allocator of a device, counting from 0. Streams come from its [Allocator.Device].
func (m *Machine) Allocator(ordinal int) (*Allocator[device.Ptr], error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return nil, fmt.Errorf("the machine is %w", mr.ErrClosed)
	}
	if a := m.devices[ordinal]; a != nil {
		return a, nil
	}
	dev, err := mr.OpenDriver(m.home.Backend(), ordinal)
	if err != nil {
		return nil, err
	}
	a, err := m.config.forDevice(dev)
	if err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	m.devices[ordinal] = a
	return a, nil
}

func (m *Machine) opened() []*Allocator[device.Ptr] {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.devices))
}

// EmptyCache is [Allocator.EmptyCache] for every device, and for pinned memory.
func (m *Machine) EmptyCache(ctx context.Context) (err error) {
	for _, a := range m.opened() {
		err = errors.Join(err, a.EmptyCache(ctx))
	}
	return errors.Join(err, m.pinned.EmptyCache(ctx))
}

// Close closes the allocators, and the devices with their streams. It is repeatable.
func (m *Machine) Close() (err error) {
	m.mu.Lock()
	m.closed = true
	m.mu.Unlock()
	if m.pinned != nil { // Open may have failed before it
		err = m.pinned.Close()
	}
	for _, a := range m.opened() {
		err = errors.Join(err, a.Close(), a.Device().Close())
	}
	return errors.Join(err, m.home.Close())
}
