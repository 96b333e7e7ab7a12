package arrowmr_test

import (
	"context"
	"fmt"

	"github.com/apache/arrow-go/v18/arrow/array"

	"github.com/gpumr/gpumr/contrib/arrowmr"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func Example() {
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()
	s := must.Get(dev.NewStream())
	onDevice := must.Get(mr.Make[byte](device.New(dev), 3, s))
	defer onDevice.Free()

	staging := must.Get(pool.New(pinned.New(dev), pool.Options{MaxSize: 64 << 20}))
	defer staging.Close()
	mem := must.Get(arrowmr.New(staging, arrowmr.Options{Stream: s}))

	builder := array.NewUint8Builder(mem)
	defer builder.Release()
	builder.AppendValues([]uint8{2, 3, 5}, nil)
	column := builder.NewUint8Array()
	must.Do(mr.Copy(onDevice, must.Get(mem.View(column.Uint8Values())), s))
	column.Release() // safe, though the copy may still be queued

	fmt.Println(onDevice.At(context.Background(), 2, s))
	// Output: 5 <nil>
}
