package pool_test

import (
	"context"
	"fmt"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func simulated() (*mr.Device, *mr.Stream) {
	dev := must.Get(mr.OpenDriver(sim.New(sim.Config{}), 0))
	return dev, must.Get(dev.NewStream())
}

func ExampleNew() {
	dev, s := simulated()
	defer dev.Close()

	p := must.Get(pool.New(device.New(dev), pool.Options{MaxSize: 8 << 30}))
	defer p.Close()
	for range 100 {
		buf := must.Get(mr.Make[float32](p, 1<<20, s))
		must.Do(buf.Free())
	}
	fmt.Println(p.Stats().Reserved.Peak>>20, "MiB reserved")

	must.Do(mr.Trim(context.Background(), p, 0))
	fmt.Println(p.Stats().Reserved.Current, "after a trim")
	// Output:
	// 4 MiB reserved
	// 0 after a trim
}

func ExampleNewPaged() {
	dev, s := simulated()
	defer dev.Close()

	p := must.Get(pool.NewPaged(dev, pool.Options{MaxSize: 24 << 20}))
	defer p.Close()
	first := must.Get(mr.Make[byte](p, 8<<20, s))
	middle := must.Get(mr.Make[byte](p, 8<<20, s))
	defer middle.Free()
	must.Do(first.Free())

	large := must.Get(mr.Make[byte](p, 16<<20, s)) // needs the pages that first had
	defer large.Free()
	fmt.Println(p.Stats().Moved>>20, "MiB moved")
	// Output: 8 MiB moved
}

func ExamplePool_OnPressure() {
	dev, s := simulated()
	defer dev.Close()
	p := must.Get(pool.NewPaged(dev, pool.Options{MaxSize: 8 << 20}))
	defer p.Close()

	cache := must.Get(mr.Make[byte](p, 8<<20, s))
	remove := p.OnPressure(func(size int) bool {
		fmt.Println("dropping the cache for", size, "bytes")
		return cache.Free() == nil
	})
	defer remove()
	must.Do(must.Get(mr.Make[byte](p, 1000, s)).Free())
	// Output: dropping the cache for 1000 bytes
}

func ExampleNewPrivate() {
	dev, s := simulated()
	defer dev.Close()
	p := must.Get(pool.NewPaged(dev, pool.Options{}))
	defer p.Close()

	private := must.Get(pool.NewPrivate(p, pool.PrivateOptions{}))
	defer private.Close()
	graph := must.Get(s.Capture(func() error {
		scratch, err := mr.Make[float32](private, 1<<20, s)
		if err != nil {
			return err
		}
		defer scratch.Free()
		return scratch.Fill(0, s)
	}))
	defer graph.Close()
	must.Do(graph.Launch(s))
	fmt.Println(private.Graphs(), "graph holds", private.Stats().Reserved.Current>>20, "MiB")
	// Output: 1 graph holds 4 MiB
}

func ExamplePool_Resize() {
	dev, s := simulated()
	defer dev.Close()
	ctx := context.Background()
	p := must.Get(pool.NewPaged(dev, pool.Options{}))
	defer p.Close()
	r := adapt.Limit(p, 1<<30)

	cache := must.Get(mr.MakeGrowable[float32](ctx, r, 0, 1<<28, s)) // empty, with room for 1 GiB
	defer cache.Free()
	address := cache.Ptr()
	must.Do(cache.Resize(ctx, 1<<20, s))              // maps 4 MiB, which the limit is charged for
	must.Do(cache.Append(ctx, []float32{1, 2, 3}, s)) // grows, and uploads
	fmt.Println(cache.Ptr() == address, cache.Len(), p.Stats().Reserved.Current>>20, "MiB")
	// Output: true 1048579 6 MiB
}

func ExamplePool_Sleep() {
	dev, s := simulated()
	defer dev.Close()
	ctx := context.Background()
	p := must.Get(pool.NewPaged(dev, pool.Options{}))
	defer p.Close()
	weights := must.Get(mr.Make[float32](p, 1<<20, s))
	defer weights.Free()
	must.Do(weights.Fill(0.5, s))

	must.Do(p.Sleep(ctx, pinned.New(dev))) // nil would drop the contents
	fmt.Println(p.Stats().Reserved.Current, weights.Fill(0, s))
	must.Do(p.Wake(ctx))
	fmt.Println(must.Get(weights.At(ctx, 7, s)))
	// Output:
	// 0 the pool is asleep
	// 0.5
}
