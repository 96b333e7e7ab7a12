package host_test

import (
	"fmt"
	"log"
	"testing"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestKeepsTheContract(t *testing.T) {
	mrtest.Check(t, func(*mr.Device) mr.MemoryResource[host.Ptr] { return host.New() }, nil, mrtest.Options{})
}

func Example() {
	buf, err := mr.Make[int32](host.New(), 3, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer buf.Free()
	copy(mr.Elements(buf), []int32{1, 2, 3})
	fmt.Println(mr.Elements(buf))
	// Output: [1 2 3]
}
