package mr_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pinned"
)

func Example() {
	ctx := context.Background()
	dev := must.Get(mr.Open("gpu,sim"))
	defer dev.Close()
	s := must.Get(dev.NewStream())

	weights := must.Get(mr.Make[float32](device.New(dev), 4, s))
	defer weights.Free()
	result := must.Get(mr.Make[float32](pinned.New(dev), 4, s))
	defer result.Free()

	must.Do(weights.Upload(ctx, []float32{1, 2, 3, 4}, s))
	tail := must.Get(weights.Slice(2, 4))
	must.Do(tail.Fill(0.5, s))
	must.Do(mr.Copy(result, weights, s))
	must.Do(s.Synchronize(ctx))
	fmt.Println(mr.Elements(result))
	// Output: [1 2 0.5 0.5]
}

func ExampleStream_WaitStream() {
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()
	compute, transfer := must.Get(dev.NewStream()), must.Get(dev.NewStream())
	onHost := must.Get(mr.Make[int32](pinned.New(dev), 2, nil))
	defer onHost.Free()

	halo := must.Get(mr.Make[int32](device.New(dev), 2, compute))
	must.Do(halo.Fill(7, compute))
	must.Do(transfer.WaitStream(compute))
	must.Do(mr.Copy(onHost, halo, transfer))
	must.Do(halo.Free()) // ordered after both streams

	must.Do(transfer.Synchronize(context.Background()))
	fmt.Println(mr.Elements(onHost))
	// Output: [7 7]
}

func ExampleStream_Capture() {
	dev := must.Get(mr.Open("sim"))
	defer dev.Close()
	s := must.Get(dev.NewStream())
	buf := must.Get(mr.Make[int32](device.New(dev), 1, s))
	defer buf.Free()

	graph := must.Get(s.Capture(func() error { return buf.Fill(42, s) }))
	defer graph.Close()
	must.Do(graph.Launch(s))
	fmt.Println(buf.At(context.Background(), 0, s))
	// Output: 42 <nil>
}

func ExampleOutOfMemoryError() {
	dev := must.Get(mr.OpenDriver(sim.New(sim.Config{Capacity: 1 << 30}), 0))
	defer dev.Close()

	_, err := mr.Make[float64](device.New(dev), 1<<30, nil)
	if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); ok {
		fmt.Println(refusal.Layer, refusal.Requested, refusal.Free)
	}
	// Output: device 8589934592 1073741824
}
