package mr

// Resources that know nothing of each other still share a device. So each that keeps memory it could do without says so
// to the device, and one that finds the device full asks the others before it refuses a request.

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// A Reclaimer is a holder of device memory that can give some back to the driver when another needs it. Every pool is
// one. Its functions are called with no lock held, on the goroutine that allocates.
type Reclaimer struct {
	// Yield, if set, gives back about size bytes without waiting for queued work, and reports whether it gave any.
	Yield func(size int) (freed bool)
	// Spare returns how many bytes Reclaim could give back.
	Spare func() int
	// Reclaim gives back about size bytes, and may wait for queued work.
	Reclaim func(ctx context.Context, size int) error
	// LastResort is for memory that is costly to give up. Reclaim is then called only if the others had too little.
	LastResort bool
}

// A deviceReclaimer gives a registration an identity, with the device that it was made on.
type deviceReclaimer struct {
	*Reclaimer
	dev *Device
}

// AddReclaimer has r asked for memory until remove is called, by the resources on any reference to the same GPU.
func (d *Device) AddReclaimer(r *Reclaimer) (remove func()) {
	if d == nil || r == nil {
		return func() {}
	}
	g, added := d.group, deviceReclaimer{r, d}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.reclaimers = append(g.reclaimers, added)
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.reclaimers = slices.DeleteFunc(g.reclaimers, func(other deviceReclaimer) bool { return other == added })
	}
}

// otherReclaimers returns the GPU's reclaimers, bar one. The newest come first, so that a pool that is built on another
// gives its memory to that one before that is asked. The last resorts come last.
func (d *Device) otherReclaimers(except *Reclaimer) []*Reclaimer {
	if d == nil {
		return nil
	}
	d.group.mu.RLock()
	defer d.group.mu.RUnlock()
	var others []*Reclaimer
	for _, lastResort := range [...]bool{false, true} {
		for _, r := range slices.Backward(d.group.reclaimers) {
			if r.Reclaimer != except && r.LastResort == lastResort && r.dev.info.Ordinal == d.info.Ordinal {
				others = append(others, r.Reclaimer)
			}
		}
	}
	return others
}

// Yield is for a resource that finds the device size bytes short. It has the reclaimers other than the resource's own,
// which may be nil, give back what they can without waiting. It reports whether any has.
func (d *Device) Yield(size int, own *Reclaimer) (freed bool) {
	others := slices.DeleteFunc(d.otherReclaimers(own), func(r *Reclaimer) bool { return r.Yield == nil })
	if len(others) <= 1 { // so there is no need to ask the driver what is free
		return len(others) == 1 && others[0].Yield(size)
	}
	lacking := d.countDown(size)
	for _, r := range others {
		if r.Yield(size) {
			if freed, size = true, lacking(); size <= 0 {
				break
			}
		}
	}
	return freed
}

// countDown returns a function that says how much of size is still lacking, by how the device's free bytes have risen.
func (d *Device) countDown(size int) (lacking func() int) {
	before, unknown := d.FreeMemory()
	return func() int {
		if now, err := d.FreeMemory(); err == nil && unknown == nil {
			return size - max(now-before, 0)
		}
		return size
	}
}

// ReclaimWaiter returns the Wait function for a refusal by a device that is size bytes short, or nil if the reclaimers
// other than own cannot spare that much. The function has them give it back. If none does, it returns the refusal.
func (d *Device) ReclaimWaiter(size int, own *Reclaimer, refusal OutOfMemoryError) func(context.Context) error {
	cannotWait := func(r *Reclaimer) bool { return r.Spare == nil || r.Reclaim == nil }
	others, size := slices.DeleteFunc(d.otherReclaimers(own), cannotWait), max(size, 1)
	for look := 0; look < looks && len(others) > 0; look++ {
		total := 0
		for _, r := range others {
			total += r.Spare()
		}
		if total < size && refusal.Layer == "device" { // they may have given some back just now
			total += max(d.Refusal(0, nil).Free-refusal.Free, 0)
		}
		if total >= size {
			return func(ctx context.Context) error { return d.reclaim(ctx, size, others, &refusal) }
		}
	}
	return nil
}

// Reclaimers that are at work cannot all be seen at one moment, so a refusal rests on more than one look at them.
const looks = 2

// reclaim asks the reclaimers in turn until the device has size more bytes free. It returns nil if any has helped.
func (d *Device) reclaim(ctx context.Context, size int, reclaimers []*Reclaimer, refusal *OutOfMemoryError) error {
	var failures error
	lacking := d.countDown(size)
	for range looks {
		asked, helped := false, false
		for _, r := range reclaimers {
			spare := r.Spare()
			if spare == 0 {
				continue
			}
			before := lacking()
			if before <= 0 {
				return nil
			}
			failures = errors.Join(failures, r.Reclaim(ctx, before))
			if err := ctx.Err(); err != nil {
				return err
			}
			asked, helped = true, helped || r.Spare() != spare || lacking() < before
		}
		if helped || !asked { // if there was nothing left to ask for, another request has had it given back
			return nil
		}
		if failures != nil {
			return fmt.Errorf("%w; reclaiming memory from others failed: %w", refusal, failures)
		}
	}
	return refusal
}
