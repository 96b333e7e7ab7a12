package ipc

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/undo"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/ipc/internal/lease"
)

// mapPages maps the pages that come with a lease, span bytes in all, side by side at new addresses.
func mapPages(
	ctx context.Context, dev *mr.Device, sharer driver.Sharer, l *lease.Lease, span int, cleanUps *undo.Steps,
) (driver.Addr, error) {
	pager, ok := dev.Driver().(driver.Pager)
	if !ok {
		return 0, fmt.Errorf("%w: the block lies in pages, and %v has no virtual memory", mr.ErrUnsupported, dev)
	}
	granularity, err := pager.Granularity()
	if err != nil {
		return 0, err
	}
	base, err := pager.Reserve(span, granularity)
	if err != nil {
		return 0, err
	}
	cleanUps.Add(func() error { return pager.Unreserve(base, span) })

	mapNext := func(addr driver.Addr, room int) (int, error) {
		size, file, err := l.Receive(ctx)
		if err != nil {
			return 0, err
		}
		if file == nil {
			return 0, errors.New("a page came without its descriptor: this process may have too many open files")
		}
		defer file.Close()
		if size <= 0 || size > room {
			return 0, fmt.Errorf("%w: a page of %d bytes came, and it has room for %d", ErrBadHandle, size, room)
		}
		page, err := sharer.ImportPage(int(file.Fd()))
		if err != nil {
			return 0, err
		}
		cleanUps.Add(func() error { return pager.ReleasePage(page) })
		if err := pager.Map(addr, size, page); err != nil {
			return 0, err
		}
		cleanUps.Add(func() error { return pager.Unmap(addr, size) })
		return size, pager.Grant(addr, size, dev.Info().Ordinal)
	}
	for mapped := 0; mapped < span; {
		size, err := mapNext(base+driver.Addr(mapped), span-mapped)
		if err != nil {
			return 0, err
		}
		mapped += size
	}
	return base, nil
}
