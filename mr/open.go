package mr

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/gpumr/gpumr/mr/driver"
)

// Open opens the device that a spec names: a back end and an optional ordinal, such as "cuda:0", "hip:1", "metal" or
// "sim". The name "gpu" stands for the first back end that has a real device. Of alternatives joined by commas, such
// as "gpu,sim", the first that is present is opened. The simulator is never chosen unless it is named.
func Open(spec string) (*Device, error) {
	backend, ordinal, err := resolve(spec)
	if err != nil {
		return nil, err
	}
	return OpenDriver(backend, ordinal)
}

// OpenDriver opens a device of a back end that need not be registered, such as a private simulator.
func OpenDriver(backend driver.Driver, ordinal int) (*Device, error) {
	if err := checkBackend(backend); err != nil {
		return nil, err
	}
	if err := checkOrdinal(backend, ordinal); err != nil {
		return nil, err
	}
	opened, err := backend.Open(ordinal)
	if err != nil {
		return nil, err
	}
	return newDevice(backend, opened), nil
}

// WrapContext returns a device that works in another library's context, which must outlive it and its memory.
func WrapContext(backend driver.Driver, c driver.Context) (*Device, error) {
	return wrapContext(backend, func(driver.Adopter) (driver.Context, error) { return c, nil })
}

// WrapCurrentContext is [WrapContext] for the context of the calling thread, which the caller has locked.
func WrapCurrentContext(backend driver.Driver) (*Device, error) {
	return wrapContext(backend, driver.Adopter.Current)
}

func wrapContext(backend driver.Driver, choose func(driver.Adopter) (driver.Context, error)) (*Device, error) {
	if err := checkBackend(backend); err != nil {
		return nil, err
	}
	adopter, ok := backend.(driver.Adopter)
	if !ok {
		return nil, fmt.Errorf("%w: %s has no contexts to wrap", ErrUnsupported, backend.Name())
	}
	c, err := choose(adopter)
	if err != nil {
		return nil, err
	}
	adopted, err := adopter.Adopt(c)
	if err != nil {
		return nil, err
	}
	return newDevice(backend, adopted), nil
}

// DeviceCount returns the number of devices of a back end, or of "gpu". It creates no context.
// If there are none, the error matches [ErrNoDevice] and names the missing import, library or device.
func DeviceCount(backend string) (int, error) {
	found, err := find(backend)
	if err != nil {
		return 0, err
	}
	return found.Count()
}

// ContextActive reports whether anyone in the process has opened the device that a spec names, without opening it.
func ContextActive(spec string) (bool, error) {
	backend, ordinal, err := resolve(spec)
	if err != nil {
		return false, err
	}
	prober, ok := backend.(driver.Prober)
	if !ok {
		return false, fmt.Errorf("%w: %s cannot tell whether a context is active", ErrUnsupported, backend.Name())
	}
	return prober.Active(ordinal)
}

// IsPinned reports whether p points into memory that a registered back end has pinned, for us or for anyone else.
// It is false with no back end, library or device.
func IsPinned(p unsafe.Pointer) bool {
	return slices.ContainsFunc(driver.Names(), func(name string) bool {
		backend, _ := driver.Lookup(name)
		prober, ok := backend.(driver.Prober)
		return ok && prober.Pinned(driver.Addr(p))
	})
}

const driverImports = "github.com/gpumr/gpumr/mr/driver/"

var builtIn = []string{"cuda", "hip", "metal", "sim"}

// resolve returns the first alternative of a spec that is present. A misspelt one is an error wherever it stands.
func resolve(spec string) (driver.Driver, int, error) {
	alternatives := strings.Split(spec, ",")
	names, ordinals := make([]string, len(alternatives)), make([]int, len(alternatives))
	for i, alternative := range alternatives {
		name, number, numbered := strings.Cut(strings.TrimSpace(alternative), ":")
		if _, registered := driver.Lookup(name); !registered && name != "gpu" && !slices.Contains(builtIn, name) {
			return nil, 0, unknownBackend(name)
		}
		ordinal, err := strconv.ParseUint(number, 10, 31)
		if numbered && err != nil {
			return nil, 0, fmt.Errorf("%w: in %q, %q is no device number", ErrNoDevice, alternative, number)
		}
		names[i], ordinals[i] = name, int(ordinal)
	}
	var absent error
	for i, name := range names {
		backend, err := find(name)
		if err == nil {
			err = checkOrdinal(backend, ordinals[i])
		}
		if err == nil {
			return backend, ordinals[i], nil
		}
		absent = errors.Join(absent, err)
	}
	return nil, 0, fmt.Errorf("device %q: %w", spec, absent)
}

func find(name string) (driver.Driver, error) {
	if backend, ok := driver.Lookup(name); ok {
		return backend, nil
	}
	if name == "gpu" {
		return firstReal()
	}
	if slices.Contains(builtIn, name) {
		return nil, fmt.Errorf("%w: back end %q is not linked: import _ %q", ErrNoDevice, name, driverImports+name)
	}
	return nil, unknownBackend(name)
}

func firstReal() (driver.Driver, error) {
	var absent error
	for _, name := range driver.Names() {
		if name == "sim" {
			continue
		}
		backend, _ := driver.Lookup(name)
		err := checkOrdinal(backend, 0)
		if err == nil {
			return backend, nil
		}
		absent = errors.Join(absent, err)
	}
	if absent == nil {
		absent = fmt.Errorf("%w: no GPU back end is linked: import _ %q", ErrNoDevice, driverImports+"all")
	}
	return nil, absent
}

func unknownBackend(name string) error {
	return fmt.Errorf("%w: unknown back end %q; try gpu, %s", ErrNoDevice, name, strings.Join(builtIn, ", "))
}

func checkOrdinal(backend driver.Driver, ordinal int) error {
	count, err := backend.Count()
	if err == nil && (ordinal < 0 || ordinal >= count) {
		err = fmt.Errorf("%w: there is no %s:%d among its %d devices", ErrNoDevice, backend.Name(), ordinal, count)
	}
	return err
}

// checkBackend refuses what would panic later: devices compare their back ends.
func checkBackend(backend driver.Driver) error {
	if backend == nil || !reflect.ValueOf(backend).Comparable() {
		return fmt.Errorf("%w: a back end must be a non-nil, comparable value, such as a pointer", ErrNoDevice)
	}
	return nil
}
