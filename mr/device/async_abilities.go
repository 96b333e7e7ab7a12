package device

import (
	"fmt"

	"github.com/gpumr/gpumr/mr"
)

// Device implements [mr.DeviceBinder].
func (a *Async) Device() *mr.Device { return mr.DeviceOf(a.plain) }

// GrantPeer implements [mr.PeerGranter] by refusing: the driver's peer switch does not cover its pools. [mr.Copy] works
// between devices all the same.
func (a *Async) GrantPeer(peer *mr.Device) error {
	if a.pool == nil {
		return nil
	}
	return fmt.Errorf("%w: %v cannot be given access to the driver's pool; use package pool", mr.ErrUnsupported, peer)
}

// Lookup implements [mr.Finder].
func (a *Async) Lookup(p Ptr) (mr.Block[Ptr], bool) {
	if found, ok := mr.Lookup(a.plain, p); ok {
		return found, true
	}
	block, _, found := a.blocks.Lookup(p)
	return block, found
}

// Properties implements [mr.PropertyReporter]. The free of a plain allocation waits.
func (a *Async) Properties() mr.Properties {
	return mr.Properties{FreeWaits: mr.PropertiesOf(a.plain).FreeWaits, ReusesInStreamOrder: a.pool != nil}
}
