package mrtest_test

import (
	"testing"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
)

func TestBaseResourcesPass(t *testing.T) {
	t.Run("device", func(t *testing.T) { mrtest.Check(t, device.New, nil, mrtest.Options{}) })
	t.Run("managed", func(t *testing.T) { mrtest.Check(t, managed.New, nil, mrtest.Options{}) })
	t.Run("pinned", func(t *testing.T) { mrtest.Check(t, pinned.New, nil, mrtest.Options{}) })
	t.Run("host", func(t *testing.T) {
		mrtest.Check(t, func(*mr.Device) mr.MemoryResource[host.Ptr] { return host.New() }, nil, mrtest.Options{})
	})
	t.Run("where frees wait", func(t *testing.T) {
		mrtest.Check(t, device.New, nil, mrtest.Options{Sim: sim.Config{FreeWaits: true}})
	})
}
