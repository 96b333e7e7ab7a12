package device_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestKeepsTheContract(t *testing.T) {
	mrtest.Check(t, device.New, nil, mrtest.Options{})
	testgpu.EachFake(t, func(t *testing.T, g testgpu.GPU) { mrtest.Check(t, device.New, nil, g.CheckOptions()) })
}

func TestEachDeviceHasADefaultResource(t *testing.T) {
	devs, _ := mrtest.Devices(t, sim.Config{Devices: 2})
	plain := device.Default(devs[0])
	assert.Same(t, plain, device.Default(devs[0]))
	assert.Same(t, devs[1], mr.DeviceOf(device.Default(devs[1])))

	chosen := device.New(devs[0])
	assert.Same(t, plain, device.SetDefault(devs[0], chosen))
	assert.Same(t, chosen, device.Default(devs[0]))
	assert.Same(t, chosen, device.SetDefault(devs[0], nil))
	require.NotSame(t, chosen, device.Default(devs[0]))
}
