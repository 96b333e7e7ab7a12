// Command compose stacks a pool, a limit and a logger on a GPU's memory, and uses a typed buffer from them.
package main

import (
	"context"
	"fmt"
	"log"
	"log/slog"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	_ "github.com/gpumr/gpumr/mr/driver/all"
	"github.com/gpumr/gpumr/mr/pool"
)

func main() {
	dev, err := mr.Open("gpu,sim") // the first real GPU, else the simulator
	check(err)
	defer dev.Close()
	s, err := dev.NewStream()
	check(err)

	p, err := pool.New(device.New(dev), pool.Options{MaxSize: 8 << 30})
	check(err)
	defer p.Close()
	r := adapt.Log(adapt.Limit(p, 4<<30), slog.Default())

	buf, err := mr.Make[float32](r, 1<<20, s) // buf.Ptr() is a device.Ptr
	check(err)
	defer buf.Free()
	check(buf.Fill(1.5, s))

	last, err := buf.At(context.Background(), buf.Len()-1, s)
	check(err)
	fmt.Println(buf.Len(), "elements, the last of them", last)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
