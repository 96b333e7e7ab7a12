package device_test

import (
	"context"
	"fmt"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	_ "github.com/gpumr/gpumr/mr/driver/sim"
)

func ExampleNewAsync() {
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()
	s := must.Get(dev.NewStream())

	r := must.Get(device.NewAsync(dev, device.AsyncOptions{}))
	defer r.Close()
	buf := must.Get(mr.Make[float32](r, 1024, s))
	defer buf.Free()

	must.Do(buf.Fill(1.5, s))
	fmt.Println(buf.At(context.Background(), 1023, s))
	// Output: 1.5 <nil>
}
