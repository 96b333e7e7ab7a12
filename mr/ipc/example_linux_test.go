package ipc_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/ipc"
)

// Two simulators stand in for two processes.
func Example() {
	ctx := context.Background()
	dev, s := openSimulator()
	defer dev.Close()
	r := device.New(dev)
	buf, err := mr.Make[float32](r, 1024, s)
	check(err)
	defer buf.Free()
	check(buf.Fill(1.5, s))

	export, err := ipc.Export(r, buf.Ptr(), s) // importers wait for the work queued on s so far
	check(err)
	defer export.Close()
	message, err := export.Handle().MarshalBinary()
	check(err)

	otherProcess(ctx, message)
	// Output: 4096 bytes, ending in 1.5
}

func otherProcess(ctx context.Context, message []byte) {
	dev, s := openSimulator()
	defer dev.Close()

	var handle ipc.Handle
	check(handle.UnmarshalBinary(message))
	block, err := ipc.Import(ctx, dev, handle, s)
	check(err)
	defer block.Close()
	view, err := mr.ViewOf[float32](dev, block.Ptr(), block.Size()/4)
	check(err)

	last, err := view.At(ctx, view.Len()-1, s)
	check(err)
	fmt.Println(block.Size(), "bytes, ending in", last)
}

func openSimulator() (*mr.Device, *mr.Stream) {
	dev, err := mr.OpenDriver(sim.New(sim.Config{}), 0)
	check(err)
	s, err := dev.NewStream()
	check(err)
	return dev, s
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
