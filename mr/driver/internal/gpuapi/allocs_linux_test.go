//go:build !race

package gpuapi_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpumr/gpumr/mr/driver"
)

func TestCallsMakeNoGoAllocation(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		s, e := r.stream(), r.event(0)
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			addr, err := r.Alloc(driver.DeviceMemory, 512, 0)
			r.ok(err)
			r.ok(r.Fill(addr, 1, 512, s))
			r.ok(r.Copy(addr, addr+256, 256, s))
			r.ok(r.Record(e, s))
			for done := false; !done; {
				done, err = r.Done(e)
				r.ok(err)
			}
			r.ok(r.Free(driver.DeviceMemory, addr))
		}))
	})
}
