package cuda_test

import (
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/cuda"
)

func ExampleNew() {
	backend := cuda.New(cuda.Options{Library: "/no/such/libcuda.so.1"})
	dev, err := mr.OpenDriver(backend, 0)
	if errors.Is(err, mr.ErrNoDevice) {
		fmt.Println("no", backend.Name(), "device")
		return
	}
	defer dev.Close()
	fmt.Println(dev.Info().Name)
	// Output: no cuda device
}
