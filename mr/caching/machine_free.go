package caching

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
)

// Free frees a block of any device, given only its address.
func (m *Machine) Free(p device.Ptr, s *mr.Stream) error {
	for _, a := range m.opened() {
		if _, found := mr.Lookup(a, p); found {
			return a.Free(p, s)
		}
	}
	return mr.Free(nil, p, s)
}
