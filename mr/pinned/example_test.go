package pinned_test

import (
	"fmt"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	_ "github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pinned"
)

func Example() {
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()
	s := must.Get(dev.NewStream())

	staging := must.Get(mr.Make[byte](pinned.New(dev), 5, s))
	defer staging.Free()
	copy(mr.Elements(staging), "hello")
	fmt.Println(string(mr.Elements(staging)), mr.IsPinned(staging.Ptr().Host()))
	// Output: hello true
}
