package mr_test

import (
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/host"
)

// largest is an adaptor that refuses blocks above a size.
type largest[P mr.Pointer] struct {
	mr.MemoryResource[P]
	size int
}

func (r largest[P]) Upstream() mr.MemoryResource[P] { return r.MemoryResource }

func (r largest[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := l.Check(); err != nil {
		return 0, err
	}
	if l.Size > r.size {
		return 0, &mr.OutOfMemoryError{Layer: "largest", Requested: l.Size}
	}
	return r.MemoryResource.Allocate(l, s)
}

func ExampleAdaptor() {
	r := largest[host.Ptr]{host.New(), 1024}
	_, err := mr.Make[byte](r, 2048, nil)
	fmt.Println(err)
	_, hasStats := mr.StatsOf(r)
	fmt.Println(hasStats)
	// Output:
	// out of memory: largest refused 2 KiB; something must be freed first
	// true
}
