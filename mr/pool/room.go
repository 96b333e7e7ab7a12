package pool

// How much a pool may grow. Its cap and its headroom are hard limits, and so is the device's free memory for a paged
// pool, which would otherwise fill the device piece by piece before it failed. The device's last few hundred MiB are a
// margin for kernels and other libraries: the pool takes them only when none of its free memory will do.
//
// Where the driver overcommits, as much again is out of every resource's reach, and does not count as free here. The
// limit is kept by mr.Device.Admit: a paged pool makes its pieces through that, as the plain resource does chunks.

import (
	"errors"
	"math"

	"github.com/gpumr/gpumr/internal/margin"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// A pool that is far from the margin asks what is free once it has taken 1/askShare of that.
const askShare = 128

// deviceRoom is what a pool knows of the device's free memory.
type deviceRoom struct {
	direct  bool // the pool takes device memory straight from the driver
	yielded bool // it has given memory to a sibling since it was last trimmed
	margin  int  // 0 unless it does
	barred  int  // the free bytes that such a pool may never take
	ceiling int  // the bytes that the pool would have reserved if it took all that was free when it last asked
	unasked int  // the bytes that it has grown by since then
}

// leaveMargin makes the pool mind the device's margin.
func (e *engine) leaveMargin() {
	info := e.dev.Info()
	e.device.direct, e.device.margin, e.device.barred = true, margin.Of(info), margin.Hard(info)
	if p := e.pagedBacking(); p != nil && info.Overcommits {
		p.pager = admittedPager{p.pager, e.dev}
	}
}

// An admittedPager refuses the pages that its driver would overcommit. The pool's own reading of the free bytes cannot
// prevent that, since other resources may take them while it grows.
type admittedPager struct {
	driver.Pager
	dev *mr.Device
}

func (a admittedPager) NewPage(size int, shareable bool) (page driver.Page, err error) {
	err = a.dev.Admit(mr.DeviceMemory, size, func() (err error) {
		page, err = a.Pager.NewPage(size, shareable)
		return err
	})
	return page, err
}

// askFreeMemory brings the ceiling up to date, with the lock released, before a growth by size bytes. It spares small
// growths the question while the device is far from full.
func (e *engine) askFreeMemory(size int) error {
	d := &e.device
	plentiful := d.unasked+size < e.deviceFree()/askShare && e.deviceFree() > 2*margin.Largest
	if e.opts.Headroom == 0 && (plentiful || d.margin == 0 && e.backing.pageSize() == 0) {
		return nil
	}
	// If the pool grew or shrank meanwhile, the answer may be from before that or after.
	const tries = 4
	for range tries {
		var free int
		var err error
		before := e.stats.Reserved
		e.unlocked(func() { free, err = e.dev.FreeMemory() })
		if err != nil && (e.opts.Headroom > 0 || !errors.Is(err, mr.ErrUnsupported)) {
			return err
		}
		if d.ceiling, d.unasked = before.Current+free-d.barred, 0; err != nil { // the driver can still refuse
			d.ceiling = e.dev.Info().Memory
		}
		if e.stats.Reserved == before {
			break
		}
	}
	return nil
}

// deviceFree returns the bytes of the device that are free, as far as the pool knows.
func (e *engine) deviceFree() int { return max(e.device.ceiling-e.stats.Reserved.Current, 0) }

// room returns how many bytes the pool may still take, with or without the device's margin.
func (e *engine) room(withMargin bool) int {
	room := e.maxSize - e.stats.Reserved.Current
	if e.opts.Headroom > 0 || e.backing.pageSize() > 0 {
		room = min(room, e.deviceFree()-max(e.opts.Headroom-e.device.barred, 0))
	}
	if e.device.margin > 0 && !withMargin {
		room = min(room, e.deviceFree()-e.device.margin)
	}
	return max(room-e.calls.incoming, 0)
}

// roomAhead returns how many bytes the pool may take that no request needs yet.
func (e *engine) roomAhead() int {
	room := math.MaxInt
	if limit := e.opts.SoftLimit; limit > 0 {
		room = max(limit-e.stats.Reserved.Current-e.calls.incoming, 0)
	}
	return min(room, e.room(false))
}

// noteReserved counts a chunk or a piece that the pool has taken.
func (e *engine) noteReserved(size int) {
	e.stats.Reserved.Add(size)
	e.stats.Segments.Add(1)
	e.device.unasked += size
}

// noteReleased counts a chunk or a piece that the pool has given back.
func (e *engine) noteReleased(size int) {
	e.stats.Reserved.Remove(size)
	e.stats.Segments.Remove(1)
}
