package mr_test

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
)

// basic is a back end with none of the optional interfaces.
type basic struct {
	driver.Driver
	name string
}

func (b *basic) Name() string { return b.name }

func (b *basic) Open(ordinal int) (driver.Device, error) {
	d, err := b.Driver.Open(ordinal)
	return struct{ driver.Device }{d}, err
}

func openBasic(t *testing.T, ordinals int) ([]*mr.Device, *sim.GPU) {
	gpu := sim.New(sim.Config{Devices: ordinals, Races: true})
	t.Cleanup(func() {
		assert.NoError(t, gpu.Err())
		assert.NoError(t, gpu.Leaks())
	})
	backend := &basic{gpu, "basic"}
	var devs []*mr.Device
	for ordinal := range ordinals {
		dev, err := mr.OpenDriver(backend, ordinal)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, dev.Close()) })
		devs = append(devs, dev)
	}
	return devs, gpu
}

func TestSpecsOpenTheFirstDeviceThatIsPresent(t *testing.T) {
	for _, spec := range []string{"sim", "sim:0", "sim:9, sim", "metal:7,sim"} {
		dev, err := mr.Open(spec)
		require.NoError(t, err, spec)
		assert.Equal(t, "sim:0", dev.String())
		require.NoError(t, dev.Close())
	}
}

func TestBadSpecsAreQuotedAndNeverFallBackToTheSimulator(t *testing.T) {
	for spec, cause := range map[string]string{
		"sim:9":      "there is no sim:9",
		"sim:-1":     `"-1" is no device number`,
		"cuda:x":     `"x" is no device number`,
		"sim:":       `"" is no device number`,
		"nope":       `unknown back end "nope"`,
		"":           `unknown back end ""`,
		"cdua,sim":   `unknown back end "cdua"`,
		"sim,cuda:x": `"x" is no device number`,
		"gpu:999":    `"gpu:999"`,
	} {
		dev, err := mr.Open(spec)
		assert.Nil(t, dev)
		assert.ErrorIs(t, err, mr.ErrNoDevice)
		assert.ErrorContains(t, err, cause)
	}
	for _, backend := range []driver.Driver{nil, struct {
		driver.Driver
		_ []int
	}{}} {
		_, err := mr.OpenDriver(backend, 0)
		assert.ErrorContains(t, err, "non-nil, comparable")
	}
	_, err := mr.OpenDriver(sim.New(sim.Config{}), -1)
	assert.ErrorIs(t, err, mr.ErrNoDevice)
}

func TestProbesCreateNoContext(t *testing.T) {
	count, err := mr.DeviceCount("sim")
	require.NoError(t, err)
	assert.Equal(t, 1, count)
	_, err = mr.DeviceCount("nope")
	assert.ErrorIs(t, err, mr.ErrNoDevice)
	_, err = mr.ContextActive("sim:1")
	assert.ErrorIs(t, err, mr.ErrNoDevice)
	active := func() bool { active, err := mr.ContextActive("sim"); require.NoError(t, err); return active }
	assert.False(t, mr.IsPinned(unsafe.Pointer(new(int))))
	assert.False(t, active())

	dev, err := mr.Open("sim")
	require.NoError(t, err)
	defer dev.Close()
	assert.True(t, active())
	b := buffer[byte](t, pinned.New(dev), 64, nil)
	assert.True(t, mr.IsPinned(unsafe.Pointer(&mr.Elements(b)[63])))
}

func TestOpeningADeviceTwiceSharesOneContext(t *testing.T) {
	second, gpu := mrtest.Device(t)
	first, err := mr.OpenDriver(gpu, 0)
	require.NoError(t, err)
	assert.True(t, first.Same(second))
	s := mrtest.Stream(t, second)
	theirs, ours := buffer[byte](t, device.New(first), mib, s), buffer[byte](t, device.New(second), mib, s)
	require.NoError(t, theirs.Fill(1, s))
	require.NoError(t, ours.Fill(2, s))
	require.NoError(t, theirs.Free())
	require.NoError(t, first.Close())
	require.NoError(t, first.Close())

	assert.Equal(t, byte(2), contents(t, ours, s)[mib-1])
	require.NoError(t, ours.Free())
	require.NoError(t, second.Close())
	assert.Zero(t, gpu.Live().Contexts)

	again, err := mr.OpenDriver(gpu, 0)
	require.NoError(t, err)
	defer again.Close()
	assert.NoError(t, buffer[byte](t, device.New(again), mib, nil).Fill(3, nil))
}

func TestTheContextLastsUntilTheLastBlockIsFreed(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s, r := mrtest.Stream(t, dev), device.New(dev)
	b := buffer[byte](t, r, 64, s)
	release, err := dev.Retain()
	require.NoError(t, err)
	require.NoError(t, dev.Close())
	assert.True(t, dev.Closed())
	assert.True(t, s.Closed())

	_, err = r.Allocate(mr.Layout{Size: 1}, nil)
	assert.ErrorIs(t, err, mr.ErrClosed)
	_, err = dev.NewStream()
	assert.ErrorIs(t, err, mr.ErrClosed)
	_, err = dev.NewEvent()
	assert.ErrorIs(t, err, mr.ErrClosed)
	_, err = dev.Retain()
	assert.ErrorIs(t, err, mr.ErrClosed)

	require.NoError(t, release())
	require.NoError(t, release())
	assert.Equal(t, 1, gpu.Live().Contexts)
	require.NoError(t, b.Free())
	assert.Zero(t, gpu.Live().Contexts)
}

func TestForeignContextsCanBeWrapped(t *testing.T) {
	owner, gpu := mrtest.Device(t)
	require.NoError(t, owner.Do(func() error {
		dev, err := mr.WrapCurrentContext(gpu)
		require.NoError(t, err)
		assert.True(t, dev.Same(owner))
		return dev.Close()
	}))
	dev, err := mr.WrapContext(owner.Backend(), owner.Info().Context)
	require.NoError(t, err)
	require.NoError(t, dev.Close())
	assert.Equal(t, 1, gpu.Live().Contexts)

	_, err = mr.WrapCurrentContext(gpu)
	assert.ErrorIs(t, err, mr.ErrNoDevice)
	_, err = mr.WrapContext(&basic{gpu, "basic"}, 1)
	assert.ErrorIs(t, err, mr.ErrUnsupported)
	_, err = mr.WrapContext(nil, 1)
	assert.ErrorIs(t, err, mr.ErrNoDevice)
}

func TestNilAndZeroValuesGiveErrors(t *testing.T) {
	for _, dev := range []*mr.Device{nil, {}} {
		_, stream := dev.NewStream()
		_, event := dev.NewEvent()
		_, free := dev.FreeMemory()
		_, retain := dev.Retain()
		_, allocate := device.New(dev).Allocate(mr.Layout{Size: 1}, nil)
		for _, err := range []error{stream, event, free, retain, allocate, dev.Do(nil), dev.Do(dev.Close)} {
			assert.Error(t, err)
		}
		assert.Equal(t, "no device", dev.String())
		assert.Zero(t, dev.Info())
		assert.Nil(t, dev.Backend())
		assert.Nil(t, dev.Driver())
		assert.NoError(t, dev.Close())
	}
	s, e, g := new(mr.Stream), new(mr.Event), new(mr.Graph)
	_, capture := s.Capture(func() error { return nil })
	for _, err := range []error{capture, s.Ready(), s.WaitEvent(e), e.Record(s), e.Wait(t.Context()), g.Launch(s)} {
		assert.ErrorIs(t, err, mr.ErrClosed)
	}
	for _, closer := range []interface{ Close() error }{s, e, g, (*mr.Stream)(nil), (*mr.Event)(nil), (*mr.Graph)(nil)} {
		assert.NoError(t, closer.Close())
	}
	assert.NoError(t, (*mr.Buffer[byte, device.Ptr])(nil).Free())
	assert.NoError(t, new(mr.Buffer[byte, device.Ptr]).FreeOn(nil))
}
