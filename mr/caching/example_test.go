package caching_test

import (
	"fmt"
	"log"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	_ "github.com/gpumr/gpumr/mr/driver/sim"
)

func Example() {
	machine, err := caching.Open("sim", caching.Options{MemoryFraction: 0.9}) // or "gpu"
	if err != nil {
		log.Fatal(err)
	}
	defer machine.Close()

	gpu, err := machine.Allocator(0)
	if err != nil {
		log.Fatal(err)
	}
	s, err := gpu.Device().NewStream()
	if err != nil {
		log.Fatal(err)
	}
	buf, err := mr.Make[float32](gpu, 1<<20, s) // or machine.Pinned()
	if err != nil {
		log.Fatal(err)
	}
	defer buf.Free()

	fmt.Println(gpu.Name(), gpu.TorchStats()["allocated_bytes.all.current"])
	// Output: pages 4194304
}

func ExampleAllocator_Observer() {
	dev, err := mr.Open("sim")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	gpu, err := caching.New(dev, caching.Options{Settings: "expandable_segments:False"})
	if err != nil {
		log.Fatal(err)
	}
	defer gpu.Close()

	stop := gpu.Observer().Attach(adapt.NewHistory(adapt.HistoryOptions{Records: 10_000}))
	defer stop()
	buf, err := mr.Make[byte](gpu.Observer().Label("weights"), 8<<20, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer buf.Free()

	span := adapt.SnapshotOf(gpu).Segments[0].Spans[0]
	fmt.Println(span.Label, span.Size)
	// Output: weights 8388608
}
