package transfer_test

import (
	"context"
	"fmt"
	"strings"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/transfer"
)

func ExampleLoad() {
	ctx, dev := context.Background(), must.Get(mr.Open("sim"))
	defer dev.Close()
	s := must.Get(dev.NewStream())
	weights := must.Get(mr.Make[float32](device.New(dev), 1<<17, s))
	defer weights.Free()
	const headerSize = 8
	file := strings.NewReader(strings.Repeat("x", headerSize+weights.Size()))

	err := transfer.Load(ctx, weights, file, headerSize, s, transfer.Options{
		Progress: func(done, total int) { fmt.Printf("%d%%\n", 100*done/total) },
	})
	fmt.Println(err)
	fmt.Println(transfer.Load(ctx, weights, file, 2*headerSize, s, transfer.Options{}))
	// Output:
	// 50%
	// 100%
	// <nil>
	// reading at offset 524296: unexpected EOF
}
