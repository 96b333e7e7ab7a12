package device

// The driver's pool gives its idle memory to the device's other pools, and takes theirs, as those of package pool do.

import (
	"context"
	"errors"

	"github.com/gpumr/gpumr/mr"
)

func (a *Async) joinSiblings() {
	// reservedLess returns what the resource reserves once it has given back size bytes.
	reservedLess := func(size int) (keep int) {
		a.update(func() { keep = max(a.pooled.reserved-size, 0) })
		return keep
	}
	a.reclaimer = &mr.Reclaimer{
		Yield: func(size int) bool {
			if !a.enter(true) {
				return false
			}
			defer a.leave()
			a.refresh()
			return a.giveBack(reservedLess(size))
		},
		Spare: func() (spare int) {
			a.update(func() { spare = a.idle() })
			return max(spare, 0)
		},
		Reclaim: func(ctx context.Context, size int) error { return a.Trim(ctx, reservedLess(size)) },
	}
	a.stops = append(a.stops, a.Device().AddReclaimer(a.reclaimer))
}

// shortfall returns how many bytes the device lacks for a request that has failed, or 0 if it is not full.
func shortfall(err error) int {
	if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); ok && refusal.Layer == "device" {
		const driverPage = 2 << 20
		return max(refusal.Requested-refusal.Free, 0) + driverPage
	}
	return 0
}

// offerReclaim adds the wait for the other pools' memory to a refusal from explain that has no other.
func (a *Async) offerReclaim(err error) error {
	if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); ok && refusal.Wait == nil && shortfall(err) > 0 {
		refusal.Wait = a.Device().ReclaimWaiter(refusal.Requested-refusal.Free-refusal.Cached, a.reclaimer, *refusal)
	}
	return err
}
