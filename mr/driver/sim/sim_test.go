package sim_test

import (
	"errors"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func TestSharedSimulatorIsRegistered(t *testing.T) {
	shared, ok := driver.Lookup("sim")
	require.True(t, ok)
	require.Equal(t, 1, must(shared.Count()))
	d := must(shared.Open(0))
	require.Equal(t, 80<<30, d.Info().Memory)
	require.NoError(t, d.Close())
}

func TestBadConfigurationIsNamedOnOpening(t *testing.T) {
	for text, c := range map[string]sim.Config{
		"Devices is -1": {Devices: -1}, "Devices is 65": {Devices: 65},
		"Capacity is -5": {Capacity: -5}, "Granularity is 3": {Granularity: 3},
	} {
		err := errOf(sim.New(c).Open(0))
		require.ErrorIs(t, err, driver.ErrNoDevice)
		require.ErrorContains(t, err, text)
	}
	require.ErrorIs(t, errOf(sim.New(sim.Config{}).Open(1)), driver.ErrNoDevice)
}

func TestSwitchesShowInInfoAndTakeFeaturesAway(t *testing.T) {
	hip := newRig(t, sim.Config{FreeWaits: true, NoPageAlias: true, OptIn: true}).Info()
	require.True(t, hip.FreeWaits && !hip.PagesAlias && hip.Paging == driver.OptIn && hip.AsyncPools == driver.OptIn)

	r := newRig(t, sim.Config{Devices: 2, NoPaging: true, NoAsyncPools: true, NoPeers: true})
	require.True(t, r.Info().Paging == driver.Unsupported && r.Info().AsyncPools == driver.Unsupported)
	for _, err := range []error{
		errOf(r.Granularity()), errOf(r.Reserve(page, 0)), errOf(r.NewPool(0)), errOf(r.DefaultPool()),
		r.EnablePeer(r.sibling(1).fullDevice),
	} {
		require.ErrorIs(t, err, driver.ErrUnsupported)
	}
}

func TestContextLastsUntilTheLastReferenceCloses(t *testing.T) {
	gpu := sim.New(sim.Config{})
	first, second := must(gpu.Open(0)), must(gpu.Open(0))
	require.Equal(t, first.Info().Context, second.Info().Context)
	require.NoError(t, first.Close())
	require.ErrorIs(t, first.Close(), driver.ErrClosed)
	require.ErrorIs(t, gpu.TakeErr(), driver.ErrClosed)
	require.True(t, must(gpu.Active(0)))

	must(second.NewStream(0))
	require.ErrorContains(t, second.Close(), "ends under a live stream")
	require.False(t, must(gpu.Active(0)))
}

func TestDoMakesAContextCurrentThatCanBeAdopted(t *testing.T) {
	r := racing(t)
	other := r.sibling(1)
	r.ok(r.Do(func() error {
		require.Panics(t, func() {
			_ = other.Do(func() error {
				require.Equal(t, other.Info().Context, must(r.gpu.Current()))
				panic("in the user's code")
			})
		})
		adopted := must(r.gpu.Adopt(must(r.gpu.Current())))
		require.Equal(t, r.Info(), adopted.Info())
		return adopted.Close()
	}))
	require.True(t, must(r.gpu.Active(0)))
	require.ErrorIs(t, errOf(r.gpu.Current()), driver.ErrNoDevice)
	require.ErrorIs(t, errOf(r.gpu.Adopt(1)), driver.ErrNoDevice)
}

// Every method is called by reflection, so that a new one cannot be forgotten.
func TestEveryCallIsCountedAndCanFail(t *testing.T) {
	calls := map[string]sim.Call{}
	for c := sim.AnyCall; c < 255; c++ {
		calls[c.String()] = c
	}
	boom := errors.New("boom")
	for method := range reflect.TypeFor[fullDevice]().Methods() {
		if method.Name == "Info" || method.Name == "Notify" {
			continue
		}
		gpu := sim.New(sim.Config{})
		d := must(gpu.Open(0))
		call, known := calls[method.Name]
		require.True(t, known, method.Name)
		gpu.Inject(sim.Fault{Call: call, Err: boom})

		var args []reflect.Value
		for in := range method.Type.Ins() {
			args = append(args, reflect.Zero(in))
		}
		bound := reflect.ValueOf(d).MethodByName(method.Name)
		invoke := bound.Call
		if method.Type.IsVariadic() {
			invoke = bound.CallSlice
		}
		results := invoke(args)
		require.ErrorIs(t, results[len(results)-1].Interface().(error), boom, method.Name)
		require.Equal(t, 1, gpu.CallsTo(call), method.Name)
		require.Equal(t, 2, gpu.Calls())
		require.NoError(t, gpu.Err())
		require.NotPanics(t, func() { invoke(args) }, "%s with zero arguments", method.Name)
	}
	require.Zero(t, sim.New(sim.Config{}).CallsTo(200))
}

func TestFaultsChooseTheirCalls(t *testing.T) {
	for want, fault := range map[string]sim.Fault{
		"x....": {},
		"..x..": {Call: sim.CallAlloc, Nth: 3},
		".xxxx": {Nth: 2, Sticky: true},
		"...xx": {MinSize: 4000, Sticky: true},
		".....": {Call: sim.CallFree, Sticky: true},
	} {
		r := newRig(t, sim.Config{})
		clear, got := r.gpu.Inject(fault), ""
		for size := 1000; size <= 5000; size += 1000 {
			if _, err := r.Alloc(driver.DeviceMemory, size, 0); errors.Is(err, driver.ErrOutOfMemory) {
				got += "x"
			} else {
				got += "."
			}
		}
		require.Equal(t, want, got)
		clear()
		r.alloc(5000)
	}
}

func TestLosingADeviceWakesItsWaitersAndSparesTheOthers(t *testing.T) {
	r := racing(t)
	other := r.sibling(1)
	r.gpu.Hold(r.a)
	e := r.mark(r.a)
	notice := r.Notify(e)
	clear := r.gpu.Inject(sim.Fault{Call: sim.CallFreeMemory, Lost: true})
	require.ErrorIs(t, errOf(r.FreeMemory()), driver.ErrDeviceLost)
	<-notice
	<-r.Notify(e)
	require.ErrorIs(t, errOf(r.Done(e)), driver.ErrDeviceLost)
	require.ErrorIs(t, r.gpu.Launch(r.a, sim.Kernel{}), driver.ErrDeviceLost)
	other.alloc(1)
	require.NotContains(t, r.gpu.Leaks().Error(), "device 0")
	clear()
	require.False(t, must(r.Done(e)))

	r.gpu.Inject(sim.Fault{Lost: true})
	require.ErrorIs(t, errOf(r.gpu.Count()), driver.ErrDeviceLost)
}

func TestLiveObjectsAreCountedAndLeaksNameTheirSites(t *testing.T) {
	r := racing(t)
	site := r.here(errOf(r.Alloc(driver.PinnedMemory, 1000, 0)))
	r.mapped(2)
	r.mark(r.a)
	must(r.NewPool(0))
	must(r.DefaultPool())
	r.ok(r.BeginCapture(r.a), errOf(r.EndCapture(r.a)))
	require.Equal(t, sim.Objects{
		Contexts: 1, Streams: 2, Events: 1, Graphs: 1, Pools: 1, Allocations: 1,
		Reservations: 1, Pages: 2, Mappings: 2, HostBytes: 1024,
	}, r.gpu.Live())
	require.ErrorContains(t, r.gpu.Leaks(), "pinned allocation of 1024 bytes, made on device 0 at "+site)
	require.NoError(t, sim.New(sim.Config{}).Leaks())
}

func TestFindingsAreCapped(t *testing.T) {
	r := racing(t)
	for range 25 {
		require.Error(t, r.DestroyEvent(7))
	}
	r.reported("and 5 more")
}
