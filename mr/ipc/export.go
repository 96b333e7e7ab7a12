package ipc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/gpumr/gpumr/internal/undo"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/ipc/internal/lease"
)

// Exported is a block on offer to other processes.
type Exported struct {
	handle   Handle
	offer    *lease.Offer
	cleanUps undo.Steps
	putOff   sync.Once
}

// Export offers the live block of r that starts at p. Importers see it as the work queued so far on s leaves it; a nil
// stream promises that it is ready.
//
// Until the export has ended, the block does not move, and its free is put off. Only [device.New] refuses the free of
// a bare block instead.
func Export(r mr.MemoryResource[device.Ptr], p device.Ptr, s *mr.Stream) (*Exported, error) {
	e := &Exported{}
	if err := e.open(r, p, s); err != nil {
		return nil, errors.Join(fmt.Errorf("ipc: export: %w", err), mr.DeviceOf(r).Undo(e.cleanUps.Run))
	}
	return e, nil
}

func (e *Exported) open(r mr.MemoryResource[device.Ptr], p device.Ptr, s *mr.Stream) error {
	dev := mr.DeviceOf(r)
	sharer, err := useDevice(dev, s, &e.cleanUps)
	if err != nil {
		return err
	}
	pages, end, err := mr.Export(r, p)
	if err != nil {
		return err
	}
	e.cleanUps.Add(end)
	block, _ := mr.Lookup(r, p)
	if block.Ptr != p {
		return fmt.Errorf("%w: no live block starts at %#x", mr.ErrInvalidPointer, uintptr(p))
	}

	e.handle = newHandle(dev.Backend().Name(), block.Layout.Size)
	if pages == nil {
		err = e.describeChunk(sharer, driver.Addr(p))
	} else {
		err = e.describePages(sharer, driver.Addr(p), pages)
	}
	if err == nil && s != nil {
		err = e.recordEvent(dev.Driver(), sharer, s)
	}
	if err != nil {
		return err
	}
	e.offer, err = lease.NewOffer(func(l *lease.Lease) error { return sendPages(l, sharer, pages) })
	if err != nil {
		return err
	}
	e.handle.wire.Offer = e.offer.ID
	return nil
}

func (e *Exported) describeChunk(sharer driver.Sharer, block driver.Addr) error {
	base, size, err := sharer.Base(block)
	if err != nil {
		return err
	}
	w := &e.handle.wire
	w.Span, w.Offset = uint64(size), uint64(block-base)
	w.Chunk, err = sharer.ExportMemory(base)
	return err
}

func (e *Exported) describePages(sharer driver.Sharer, block driver.Addr, pages []mr.Mapping) error {
	w := &e.handle.wire
	w.Flags |= paged
	w.Offset = uint64(block - pages[0].Addr)
	for _, page := range pages {
		w.Span += uint64(page.Size)
	}
	// Descriptors are made for each importer. Trying one now tells the owner, who can mend it, if they cannot be.
	return withDescriptor(sharer, pages[0].Page, func(int) error { return nil })
}

func sendPages(l *lease.Lease, sharer driver.Sharer, pages []mr.Mapping) error {
	for _, page := range pages {
		if err := withDescriptor(sharer, page.Page, func(fd int) error { return l.Send(page.Size, fd) }); err != nil {
			return err
		}
	}
	return nil
}

func withDescriptor(sharer driver.Sharer, page driver.Page, use func(fd int) error) error {
	fd, err := sharer.ExportPage(page)
	if err != nil {
		return err
	}
	defer os.NewFile(uintptr(fd), "page").Close()
	return use(fd)
}

func (e *Exported) recordEvent(d driver.Device, sharer driver.Sharer, s *mr.Stream) error {
	event, err := d.NewEvent(driver.Interprocess)
	if err != nil {
		return err
	}
	e.cleanUps.Add(func() error { return d.DestroyEvent(event) })
	if err := s.Enqueue(func(on driver.Stream) error { return d.Record(event, on) }); err != nil {
		return err
	}
	e.handle.wire.Flags |= hasEvent
	e.handle.wire.Event, err = sharer.ExportEvent(event)
	return err
}

// Handle returns what to send. It can be imported any number of times, until Close.
func (e *Exported) Handle() Handle {
	return e.handle
}

// Close withdraws the handle, and does not wait for importers. The export ends now or, if imports are open, by itself
// when the last is closed. Close is repeatable.
func (e *Exported) Close() error {
	if imported := e.offer.Withdraw(); !imported {
		return e.cleanUps.Run()
	}
	// What fails here is tried again, and reported, by Wait or another Close.
	e.putOff.Do(func() { go func() { _ = e.Wait(context.Background()) }() })
	return nil
}

// Wait waits until the export has ended: it is closed, and so is every import, with its work complete.
func (e *Exported) Wait(ctx context.Context) error {
	select {
	case <-e.offer.Ended():
		return e.cleanUps.Run()
	case <-ctx.Done():
		return ctx.Err()
	}
}
