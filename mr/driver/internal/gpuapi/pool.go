package gpuapi

import (
	"errors"
	"math"

	"github.com/gpumr/gpumr/mr/driver"
)

// NewPool implements [driver.AsyncAllocator].
func (d *Device) NewPool(keep int) (driver.Pool, error) {
	if err := d.checkSize(poolSet, keep, 0); err != nil {
		return 0, err
	}
	threshold := uintptr(keep)
	if keep == math.MaxInt {
		threshold = ^uintptr(0) // the drivers' own "never release"
	}
	return ask(d, func(t *thread) (driver.Pool, error) {
		t.scratch.pool = poolProps{kind: allocationPinned, location: onDevice(d.ordinal)}
		pool, err := t.get(poolCreate, address(&t.scratch.pool))
		if err != nil {
			return 0, err
		}
		t.results[0] = threshold
		if err := t.call(poolSet, pool, poolReleaseThreshold, address(&t.results[0])); err != nil {
			return 0, errors.Join(err, t.cleanUp(poolDestroy, pool))
		}
		return driver.Pool(pool), nil
	})
}

// DefaultPool implements [driver.AsyncAllocator].
func (d *Device) DefaultPool() (driver.Pool, error) {
	return get[driver.Pool](d, poolDefault, uintptr(d.ordinal))
}

// DestroyPool implements [driver.AsyncAllocator].
func (d *Device) DestroyPool(p driver.Pool) error { return d.call(poolDestroy, uintptr(p)) }

// AllocAsync implements [driver.AsyncAllocator].
func (d *Device) AllocAsync(p driver.Pool, size int, s driver.Stream) (driver.Addr, error) {
	if err := d.checkSize(poolAlloc, size, 1); err != nil {
		return 0, err
	}
	return ask(d, func(t *thread) (driver.Addr, error) {
		return d.driver.addresses.takeAligned(pooled(0), size, alignment,
			func(size uintptr) (uintptr, error) { return t.get(poolAlloc, size, uintptr(p), uintptr(s)) },
			func(e extent) error { return t.cleanUp(poolFree, e.base, uintptr(s)) })
	})
}

// FreeAsync implements [driver.AsyncAllocator].
func (d *Device) FreeAsync(addr driver.Addr, s driver.Stream) error {
	return d.release(poolFree, pooled(addr), uintptr(s))
}

func pooled(addr driver.Addr) addressKey { return addressKey{what: "pool memory", addr: addr} }

// TrimPool implements [driver.AsyncAllocator].
func (d *Device) TrimPool(p driver.Pool, keep int) error {
	return d.call(poolTrim, uintptr(p), uintptr(max(keep, 0)))
}

// PoolReserved implements [driver.AsyncAllocator].
func (d *Device) PoolReserved(p driver.Pool) (int, error) {
	return ask(d, func(t *thread) (int, error) {
		reserved, err := t.result(t.call(poolGet, uintptr(p), poolReservedNow, t.out(0)))
		return int(reserved), err
	})
}

// TakePoolPeak implements [driver.PoolPeakReader].
func (d *Device) TakePoolPeak(p driver.Pool) (int, error) {
	return ask(d, func(t *thread) (int, error) {
		peak, err := t.result(t.call(poolGet, uintptr(p), poolReservedPeak, t.out(0)))
		if err != nil {
			return 0, err
		}
		t.results[0] = 0 // the only value that the drivers accept, which restarts the peak
		return int(peak), t.call(poolSet, uintptr(p), poolReservedPeak, address(&t.results[0]))
	})
}
