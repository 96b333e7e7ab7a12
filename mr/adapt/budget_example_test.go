package adapt_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/pool"
)

// smallGPU opens a simulated device of 64 MiB, with a pool and a stream.
func smallGPU() (dev *mr.Device, p *pool.Pool[device.Ptr], s *mr.Stream) {
	dev, err := mr.OpenDriver(sim.New(sim.Config{Capacity: 64 << 20}), 0)
	if err == nil {
		p, err = pool.New(device.New(dev), pool.Options{})
	}
	if err == nil {
		s, err = dev.NewStream()
	}
	if err != nil {
		log.Fatal(err)
	}
	return dev, p, s
}

func ExampleLimit() {
	dev, p, s := smallGPU()
	defer dev.Close()
	defer p.Close()

	_, err := mr.Make[byte](adapt.Limit(p, 1<<20), 2<<20, s)
	fmt.Println(errors.Is(err, mr.ErrOutOfMemory))
	// Output: true
}

func ExampleNewBudget() {
	dev, p, s := smallGPU()
	defer dev.Close()
	defer p.Close()

	server, err := adapt.NewBudget(32<<20, adapt.BudgetOptions{Name: "server"})
	if err != nil {
		log.Fatal(err)
	}
	tenant, err := adapt.NewBudget(8<<20, adapt.BudgetOptions{Name: "acme", Parent: server, Floor: 2 << 20})
	if err != nil {
		log.Fatal(err)
	}
	defer tenant.Close()

	_, err = mr.Make[float32](adapt.Charge(p, tenant), 4<<20, s)
	if over, ok := errors.AsType[*adapt.BudgetError](err); ok {
		fmt.Println(over.Budget.Name(), "is over budget; too large ever to fit:", over.TooLarge)
	}
	// Output: acme is over budget; too large ever to fit: true
}

func ExampleBudget_Reserve() {
	dev, p, s := smallGPU()
	defer dev.Close()
	defer p.Close()
	tenant, err := adapt.NewBudget(8<<20, adapt.BudgetOptions{})
	if err != nil {
		log.Fatal(err)
	}

	serve := func(ctx context.Context, inputSize, outputSize int) error {
		request, err := tenant.Reserve(ctx, inputSize, outputSize) // waits its turn
		if err != nil {
			return err
		}
		defer request.Close()
		scope := adapt.NewScope(adapt.Charge(p, request), s)
		defer scope.End() // frees both buffers, behind the work on s

		input, err := mr.MakeContext[byte](ctx, scope, inputSize, s)
		if err != nil {
			return err
		}
		output, err := mr.MakeContext[byte](ctx, scope, outputSize, s)
		if err != nil {
			return err
		}
		return errors.Join(input.Fill(1, s), output.Fill(0, s))
	}

	fmt.Println(serve(context.Background(), 1<<20, 2<<20), tenant.Stats().Used, tenant.Stats().Peak>>20)
	// Output: <nil> 0 3
}

func ExampleMultiStream() {
	dev, p, compute := smallGPU()
	defer dev.Close()
	defer p.Close()
	transfer, err := dev.NewStream()
	if err != nil {
		log.Fatal(err)
	}

	r := adapt.MultiStream(p)
	defer r.Close()
	l := mr.Layout{Size: 1 << 20}
	halo, err := r.Allocate(l, compute)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(r.UseOn(halo, transfer))        // work on both streams uses it
	fmt.Println(r.Deallocate(halo, l, compute)) // takes effect when both are done
	// Output:
	// <nil>
	// <nil>
}

func ExampleSpill() {
	dev, p, s := smallGPU()
	defer dev.Close()
	defer p.Close()

	r := adapt.Spill(p, managed.New(dev))
	buf, err := mr.Make[byte](r, 100<<20, s) // more than the device has
	if err != nil {
		log.Fatal(err)
	}
	defer buf.Free()
	fmt.Printf("%d MiB at a %T\n", buf.Size()>>20, buf.Ptr())
	// Output: 100 MiB at a device.Ptr
}
