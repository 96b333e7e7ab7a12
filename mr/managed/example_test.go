package managed_test

import (
	"context"
	"fmt"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	_ "github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
)

func ExamplePrefetch() {
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()
	s := must.Get(dev.NewStream())

	buf := must.Get(mr.Make[int32](managed.New(dev), 3, s))
	defer buf.Free()
	copy(mr.Elements(buf), []int32{1, 2, 3})

	must.Do(managed.Prefetch(buf.Ptr(), buf.Size(), managed.OnDevice, s))
	fmt.Println(buf.At(context.Background(), 2, s))
	// Output: 3 <nil>
}
