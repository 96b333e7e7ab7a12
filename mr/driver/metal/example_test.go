package metal_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/metal"
	"github.com/gpumr/gpumr/mr/pool"
)

// These examples need a Mac, so they have no output to check.

func Example() {
	dev, err := mr.Open("metal")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()

	if err := metal.SetMemoryFraction(dev.Driver(), 0.8); err != nil {
		log.Fatal(err)
	}
	usage, err := metal.MemoryUsage(dev.Driver())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(usage.Driver, "of", usage.Limit, "bytes")
}

// encodeKernel stands for the user's own Objective-C, called through cgo or purego.
func encodeKernel(commandBuffer, buffer metal.Handle, offset int) error {
	_, err := fmt.Printf("encoding into %#x, with buffer %#x at offset %d\n", commandBuffer, buffer, offset)
	return err
}

func runKernel(ctx context.Context, p device.Ptr, s *mr.Stream) error {
	gpu := s.Device().Driver()
	at, err := metal.Locate(gpu, p)
	if err != nil {
		return err
	}
	err = metal.Encode(gpu, s.Handle(), func(commandBuffer metal.Handle) error {
		return encodeKernel(commandBuffer, at.Buffer, at.Offset)
	})
	if err != nil {
		return err
	}
	return s.Synchronize(ctx)
}

func ExampleEncode() {
	dev, err := mr.Open("metal")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	s, err := dev.NewStream()
	if err != nil {
		log.Fatal(err)
	}
	buf, err := mr.Make[float32](device.New(dev), 1<<20, s)
	if err != nil {
		log.Fatal(err)
	}
	defer buf.Free()

	if err := runKernel(context.Background(), buf.Ptr(), s); err != nil {
		log.Fatal(err)
	}
}

// A pool that gives back idle memory before the Mac starts to swap.
func ExampleMemoryUsage() {
	dev, err := mr.Open("metal")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()

	usage, err := metal.MemoryUsage(dev.Driver())
	if err != nil {
		log.Fatal(err)
	}
	p, err := pool.New(device.New(dev), pool.Options{SoftLimit: usage.LowWatermark})
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()
}
