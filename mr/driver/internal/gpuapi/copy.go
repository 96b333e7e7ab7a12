package gpuapi

import (
	"runtime"
	"sync"

	"github.com/gpumr/gpumr/mr/driver"
)

// Copy implements [driver.Device].
func (d *Device) Copy(dst, src driver.Addr, size int, s driver.Stream) error {
	if err := d.checkSize(d.lib.copier(), size, 0); err != nil || size == 0 {
		return err
	}
	return d.run(func(t *thread) error { return queueCopy(t, uintptr(dst), uintptr(src), size, s) })
}

func (v *Vendor) copier() *function {
	if v.copyKind {
		return copyKindAsync
	}
	return copyAsync
}

func queueCopy(t *thread, dst, src uintptr, size int, s driver.Stream) error {
	if t.lib.copyKind {
		return t.call(copyKindAsync, dst, src, uintptr(size), copyByAddress, uintptr(s))
	}
	return t.call(copyAsync, dst, src, uintptr(size), uintptr(s))
}

// Fill implements [driver.Device].
func (d *Device) Fill(dst driver.Addr, value byte, size int, s driver.Stream) error {
	return d.fill(fillBytes, dst, uint32(value), size, s)
}

// FillWords implements [driver.WordFiller].
func (d *Device) FillWords(dst driver.Addr, value uint32, count int, s driver.Stream) error {
	if dst%4 != 0 {
		return d.lib.refuse(d.lib.symbol(fillWords), driver.ErrInvalidPointer, "%#x is not a multiple of 4", dst)
	}
	return d.fill(fillWords, dst, value, count, s)
}

func (d *Device) fill(f *function, dst driver.Addr, value uint32, count int, s driver.Stream) error {
	if err := d.checkSize(f, count, 0); err != nil || count == 0 {
		return err
	}
	return d.call(f, uintptr(dst), uintptr(value), uintptr(count), uintptr(s))
}

// transfers is the private stream that Go memory is copied on. The driver's "synchronous" copies will not do: they may
// return early, and they wait for other libraries' blocking streams.
type transfers struct {
	mu        sync.Mutex
	stream    driver.Stream // 0 until first use
	keptAlive [][]byte      // kept from the collector, since the driver would not say that it is done with them
}

// Read implements [driver.Device].
func (d *Device) Read(dst []byte, src driver.Addr) error {
	return d.transfer(dst, func(t *thread, host uintptr, s driver.Stream) error {
		return queueCopy(t, host, uintptr(src), len(dst), s)
	})
}

// Write implements [driver.Device].
func (d *Device) Write(dst driver.Addr, src []byte) error {
	return d.transfer(src, func(t *thread, host uintptr, s driver.Stream) error {
		return queueCopy(t, uintptr(dst), host, len(src), s)
	})
}

// transfer keeps memory in place while a copy to or from it is queued and completes.
func (d *Device) transfer(memory []byte, queue func(t *thread, host uintptr, s driver.Stream) error) error {
	if len(memory) == 0 {
		return nil
	}
	var pinner runtime.Pinner
	pinner.Pin(&memory[0])
	defer pinner.Unpin()
	return d.run(func(t *thread) error {
		s, err := d.transfers.open(t)
		if err != nil {
			return err
		}
		if err := queue(t, address(&memory[0]), s); err != nil {
			return err
		}
		wait := func() error { return t.call(streamSynchronize, uintptr(s)) }
		// Returning with the copy still queued would let it touch memory that the caller has taken back.
		if err = wait(); err != nil && wait() != nil {
			d.transfers.keepAlive(memory)
		}
		return err
	})
}

func (x *transfers) open(t *thread) (driver.Stream, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.stream != 0 {
		return x.stream, nil
	}
	s, err := t.get(streamCreate, streamNonBlocking, 0)
	x.stream = driver.Stream(s)
	return x.stream, err
}

func (x *transfers) keepAlive(memory []byte) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.keptAlive = append(x.keptAlive, memory)
}

func (c *context) closeTransfers() error {
	c.transfers.mu.Lock()
	defer c.transfers.mu.Unlock()
	if c.transfers.stream == 0 {
		return nil
	}
	return c.lib.runIn(c, func(t *thread) error { return t.cleanUp(streamDestroy, uintptr(c.transfers.stream)) })
}
