package device

import (
	"fmt"

	"github.com/gpumr/gpumr/mr"
)

// Device implements [mr.DeviceBinder].
func (a *Async) Device() *mr.Device { return mr.DeviceOf(a.orClosed().plain) }

// GrantPeer implements [mr.PeerGranter] by refusing: the driver's peer switch does not cover its pools. [mr.Copy] works
// between devices all the same.
func (a *Async) GrantPeer(peer *mr.Device) error {
	if a.orClosed().pool == nil {
		return nil
	}
	return fmt.Errorf("%w: %v cannot be given access to the driver's pool; use package pool", mr.ErrUnsupported, peer)
}

// Lookup implements [mr.Finder].
func (a *Async) Lookup(p Ptr) (mr.Block[Ptr], bool) {
	a = a.orClosed()
	if found, ok := mr.Lookup(a.plain, p); ok {
		return found, true
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if block, ok := a.live[p]; ok {
		return mr.Block[Ptr]{Ptr: p, Layout: block.layout}, true
	}
	for start, block := range a.live {
		if p-start < Ptr(block.layout.Size) {
			return mr.Block[Ptr]{Ptr: start, Layout: block.layout}, true
		}
	}
	return mr.Block[Ptr]{}, false
}

// Stats implements [mr.StatsReporter]. Reserved is asked of the driver now, so its peak is the most that Stats has seen.
func (a *Async) Stats() mr.Stats {
	a = a.orClosed()
	reserved := 0
	if a.pool != nil && a.enter(false) {
		reserved, _ = a.pool.PoolReserved(a.pool.handle) // 0 stands for unknown
		defer a.leave()
	}
	plain, _ := mr.StatsOf(a.plain)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stats.Reserved.Add(max(0, reserved-a.stats.Reserved.Current))
	a.stats.Reserved.Remove(a.stats.Reserved.Current - reserved)
	a.stats.Cached = max(0, reserved-a.stats.Allocated.Current)
	return a.stats.Plus(plain)
}

// ResetStats implements [mr.StatsResetter].
func (a *Async) ResetStats(which mr.Reset) {
	a = a.orClosed()
	mr.ResetStats(a.plain, which)
	a.update(func() { a.stats.Reset(which) })
}
