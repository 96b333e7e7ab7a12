//go:build cgo

package dlpack_test

import (
	"context"
	"fmt"

	"github.com/gpumr/gpumr/contrib/dlpack"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	_ "github.com/gpumr/gpumr/mr/driver/sim"
)

// Here Go is the consumer too. A C library would be given (*C.DLManagedTensorVersioned)(unsafe.Pointer(exported)).
func Example() {
	ctx, dev := context.Background(), must.Get(mr.Open("sim"))
	defer dev.Close()
	r, ours, theirs := device.New(dev), must.Get(dev.NewStream()), must.Get(dev.NewStream())

	buf := must.Get(mr.Make[float32](r, 6, ours))
	must.Do(buf.Fill(1.5, ours))
	exported := must.Get(dlpack.Export(ctx, buf, dlpack.Layout{Shape: []int{2, 3}}, theirs))
	must.Do(buf.Free()) // the memory stays until the consumer calls the deleter

	tensor := must.Get(dlpack.Import[float32, device.Ptr](dev, exported, theirs))
	defer tensor.Close()
	fmt.Println(tensor.Layout.Type, tensor.Layout.Shape, must.Get(tensor.View.At(ctx, 5, theirs)))
	// Output: float32 [2 3] 1.5
}
