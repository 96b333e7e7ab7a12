package hip_test

import (
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/hip"
)

func ExampleNew() {
	backend := hip.New(hip.Options{Library: "/no/such/libamdhip64.so.6"})
	dev, err := mr.OpenDriver(backend, 0)
	if errors.Is(err, mr.ErrNoDevice) {
		fmt.Println("no", backend.Name(), "device")
		return
	}
	defer dev.Close()
	fmt.Println(dev.Info().Name)
	// Output: no hip device
}
