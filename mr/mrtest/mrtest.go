// Package mrtest tests code that uses GPU memory, with no GPU.
//
// [Device] gives a test a simulated device that fails it on misuse, races and leaks, in pools' and arenas' blocks too.
// [Watch] extends those checks to a sub-allocator of your own. [Check] tests a resource against the contract of
// [mr.MemoryResource].
package mrtest

import (
	"context"
	"testing"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// Device is [Devices] for one device with the default configuration.
func Device(t testing.TB) (*mr.Device, *sim.GPU) {
	t.Helper()
	devices, gpu := Devices(t, sim.Config{})
	return devices[0], gpu
}

// Devices opens every device of a private simulator that detects races. When the test ends, held streams are released
// and the devices are closed with their streams. The test then fails if there was any misuse, race or leak.
func Devices(t testing.TB, config sim.Config) ([]*mr.Device, *sim.GPU) {
	t.Helper()
	config.Races = true
	gpu := sim.New(config)
	count, err := gpu.Count()
	if err != nil {
		t.Fatal(err)
	}
	// The context ends before the first clean-up runs, any of which might wait for a held stream.
	context.AfterFunc(t.Context(), gpu.ReleaseAll)
	var devices []*mr.Device
	t.Cleanup(func() {
		t.Helper()
		for _, dev := range devices {
			// It fails only through an injected fault or misuse, and what that leaves behind is reported next.
			_ = dev.Close()
		}
		if err := gpu.Err(); err != nil {
			t.Errorf("the GPU was misused:\n%v", err)
		}
		if err := gpu.Leaks(); err != nil {
			t.Errorf("GPU objects leaked:\n%v", err)
		}
	})
	for ordinal := range count {
		dev, err := mr.OpenDriver(gpu, ordinal)
		if err != nil {
			t.Fatal(err)
		}
		devices = append(devices, dev)
	}
	return devices, gpu
}

// Stream makes a stream, or fails the test. Closing the device closes it.
func Stream(t testing.TB, dev *mr.Device) *mr.Stream {
	t.Helper()
	s, err := dev.NewStream()
	if err != nil {
		t.Fatal(err)
	}
	return s
}
