package driver_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func TestANameCanBeRegisteredOnlyOnce(t *testing.T) {
	first, _ := driver.Lookup("sim")
	assert.PanicsWithValue(t, `driver: back end "sim" is registered twice`, func() { driver.Register(sim.New(sim.Config{})) })
	still, _ := driver.Lookup("sim")
	assert.Same(t, first, still)
}

func TestErrorsNameTheCallAndKeepTheirKind(t *testing.T) {
	err := &driver.Error{Backend: "hip", Call: "hipMalloc", Code: 2, Text: "hipErrorOutOfMemory", Err: driver.ErrOutOfMemory}
	assert.EqualError(t, err, "hip: hipMalloc: hipErrorOutOfMemory (2)")
	assert.ErrorIs(t, err, driver.ErrOutOfMemory)
	assert.ErrorIs(t, driver.ErrUnsupported, errors.ErrUnsupported)
}

func TestKindsHaveNames(t *testing.T) {
	for kind, name := range map[driver.Kind]string{
		driver.DeviceMemory: "device", driver.ManagedMemory: "managed", driver.PinnedMemory: "pinned",
		driver.HostMemory: "host", 0: "Kind(0)",
	} {
		assert.Equal(t, name, kind.String())
	}
}

func ExampleNames() {
	for _, name := range driver.Names() {
		backend, _ := driver.Lookup(name)
		count, err := backend.Count()
		fmt.Println(name, count, err)
	}
	// Output: sim 1 <nil>
}
