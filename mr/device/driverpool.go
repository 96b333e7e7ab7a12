package device

import (
	"cmp"
	"context"
	"errors"
	"math"
	"runtime"
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// A driverPool is one of the driver's pools, with what it takes to free into it after the device has been closed.
type driverPool struct {
	driver.AsyncAllocator
	dev       *mr.Device
	handle    driver.Pool
	idle      driver.Stream // carries only frees of blocks that nothing uses
	undo      []func() error
	destroyed bool // guarded by Async.mu
}

func newDriverPool(dev *mr.Device, opts AsyncOptions) (_ *driverPool, err error) {
	release, err := dev.Retain()
	if err != nil {
		return nil, err
	}
	p := &driverPool{dev: dev, undo: []func() error{release}}
	defer func() {
		if err != nil {
			err = errors.Join(err, dev.Undo(p.destroy))
		}
	}()
	p.AsyncAllocator, _ = dev.Driver().(driver.AsyncAllocator)
	if p.AsyncAllocator == nil || dev.Info().AsyncPools == driver.Unsupported {
		return nil, mr.ErrUnsupported
	}
	if opts.Shared {
		p.handle, err = p.DefaultPool()
	} else if p.handle, err = p.NewPool(cmp.Or(opts.MaxIdle, math.MaxInt)); err == nil {
		p.undo = append(p.undo, func() error { return p.DestroyPool(p.handle) })
	}
	if err != nil {
		return nil, err
	}
	if p.idle, err = dev.Driver().NewStream(0); err != nil {
		return nil, err
	}
	p.undo = append(p.undo, func() error { return dev.Driver().DestroyStream(p.idle) }, p.flush)
	if opts.InitialSize == 0 {
		return p, nil
	}
	primer, err := p.AllocAsync(p.handle, opts.InitialSize, p.idle)
	if err != nil {
		return nil, err
	}
	free := func() error { return p.FreeAsync(primer, p.idle) }
	if err := free(); err != nil {
		p.undo = append(p.undo, free)
		return nil, err
	}
	if err := p.flush(); err != nil {
		return nil, err
	}
	return p, nil
}

// freeAfter frees behind a fence whose stream is closed, on a stream made for the purpose.
func (p *driverPool) freeAfter(base driver.Addr, f mr.Fence) error {
	side, err := p.dev.NewStream()
	if err == nil {
		defer side.Close()
		if err = side.WaitFor(f); err == nil {
			err = side.Enqueue(func(on driver.Stream) error { return p.FreeAsync(base, on) })
		}
	}
	if !errors.Is(err, mr.ErrClosed) {
		return err
	}
	// The device is closed, so no stream can do the waiting.
	if err := f.Wait(context.Background()); err != nil {
		return err
	}
	return p.FreeAsync(base, p.idle)
}

// flush waits for the frees on the idle stream, which wait for nothing.
func (p *driverPool) flush() error {
	d := p.dev.Driver()
	e, err := d.NewEvent(0)
	if err != nil {
		return err
	}
	err = d.Record(e, p.idle)
	for done := false; err == nil && !done; runtime.Gosched() {
		done, err = d.Done(e)
	}
	return errors.Join(err, p.dev.Undo(func() error { return d.DestroyEvent(e) }))
}

// destroy stops at a failure, and resumes there when it is called again. On a lost device it goes on.
func (p *driverPool) destroy() (lost error) {
	for i, undo := range slices.Backward(p.undo) {
		if err := undo(); errors.Is(err, mr.ErrDeviceLost) {
			lost = err
		} else if err != nil {
			return err
		}
		p.undo = p.undo[:i]
	}
	return lost
}
