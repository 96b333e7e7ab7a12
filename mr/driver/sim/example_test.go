package sim_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func ExampleGPU_Hold() {
	gpu := sim.New(sim.Config{})
	dev, err := mr.OpenDriver(gpu, 0)
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	s, _ := dev.NewStream()

	release := gpu.Hold(s.Handle())
	fence, _ := s.Fence()
	fmt.Println(fence.Done())
	release()
	fmt.Println(fence.Wait(context.Background()))
	// Output:
	// false <nil>
	// <nil>
}

func ExampleGPU_Inject() {
	gpu := sim.New(sim.Config{})
	dev, err := mr.OpenDriver(gpu, 0)
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()

	clearFault := gpu.Inject(sim.Fault{Call: sim.CallAlloc, MinSize: 1 << 20, Sticky: true})
	_, err = device.New(dev).Allocate(mr.Layout{Size: 8 << 20}, nil)
	fmt.Println(errors.Is(err, mr.ErrOutOfMemory), gpu.Used(0))
	clearFault()
	// Output: true 0
}
