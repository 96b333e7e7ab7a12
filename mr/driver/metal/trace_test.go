package metal_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/metal"
	"github.com/gpumr/gpumr/mr/driver/metal/internal/fakemetal"
)

func signpost(phase, code int, serial uintptr, addr driver.Addr, size uintptr) fakemetal.Signpost {
	return fakemetal.Signpost{Phase: phase, Code: code, Args: [3]uintptr{serial, uintptr(addr), size}}
}

func TestEventsMarkEachOperation(t *testing.T) {
	r := newRig(t, nil)
	r.ok(metal.StartTrace(r.Device, metal.TraceEvents))
	addr := r.alloc(driver.DeviceMemory, 256)
	r.ok(r.Copy(addr+8, addr, 4, 0))
	r.ok(r.Fill(addr, 0, 8, 0))
	r.hold(0)()
	r.finish(0)
	r.ok(r.Free(driver.DeviceMemory, addr))
	r.ok(metal.StopTrace(r.Device))
	r.alloc(driver.DeviceMemory, 256)
	assert.Equal(t, []fakemetal.Signpost{
		signpost(fakemetal.Point, 1, 1, addr, 256),
		signpost(fakemetal.Point, 3, 2, addr+8, 4),
		signpost(fakemetal.Point, 4, 3, addr, 8),
		signpost(fakemetal.Point, 5, 4, 0, 0),
		signpost(fakemetal.Point, 2, 5, addr, 256),
	}, r.fake.Signposts())
}

func TestAnIntervalEndsWithItsWork(t *testing.T) {
	r := newRig(t, nil)
	addr := r.alloc(driver.DeviceMemory, 256)
	r.ok(metal.StartTrace(r.Device, metal.TraceIntervals))
	r.ok(r.Fill(addr, 0, 8, 0))
	r.ok(metal.StopTrace(r.Device))
	assert.Equal(t, []fakemetal.Signpost{signpost(fakemetal.Start, 4, 1, addr, 8)}, r.fake.Signposts())
	r.finish(0)
	assert.Equal(t, []fakemetal.Signpost{signpost(fakemetal.End, 4, 1, 0, 0)}, r.fake.Signposts())
}

func TestTraceWaitFinishesEachOperation(t *testing.T) {
	r := newRig(t, nil)
	addr := r.alloc(driver.PinnedMemory, 8)
	r.ok(metal.StartTrace(r.Device, metal.TraceIntervals|metal.TraceEvents|metal.TraceWait))
	r.ok(r.Fill(addr, 1, 4, 0))
	r.ok(metal.Encode(r.Device, 0, func(commands metal.Handle) error {
		assert.Equal(t, []byte{1}, r.read(addr, 1))
		r.userFill(commands, addr, 2)
		return nil
	}))
	assert.Equal(t, []byte{2}, r.read(addr, 1))
	assert.Len(t, r.fake.Signposts(), 6)
	r.fake.Set(fakemetal.FailCommands, 2)
	assert.ErrorIs(t, r.Fill(addr, 1, 4, 0), driver.ErrDeviceLost)
}

func TestStartTraceIsCheckedAndStopTraceAlwaysSafe(t *testing.T) {
	r := newRig(t, nil)
	r.ok(metal.StopTrace(r.Device))
	for _, bad := range []metal.TraceMode{0, metal.TraceWait, metal.TraceEvents | 8} {
		assert.ErrorContains(t, metal.StartTrace(r.Device, bad), "mode")
	}
	r.ok(metal.StartTrace(r.Device, metal.TraceEvents))
	assert.ErrorContains(t, metal.StartTrace(r.Device, metal.TraceEvents), "already")

	dev, err := replacing(r.fake, "libSystem.B.dylib", filepath.Join(t.TempDir(), "absent")).Open(0)
	require.NoError(t, err, "only tracing needs signposts")
	defer dev.Close()
	assert.ErrorIs(t, metal.StartTrace(dev, metal.TraceEvents), driver.ErrUnsupported)
}
