// Command solver moves a pulse round a ring of cells, on two streams: one computes, and the other sends each step's
// halo to the host. Every step allocates and frees, and once warm that costs no Go allocation and no more memory.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/gpumr/gpumr/mr"
	_ "github.com/gpumr/gpumr/mr/driver/all"
)

func main() {
	spec := flag.String("device", "gpu,sim", "the device to use")
	steps := flag.Int("steps", 1000, "how many steps to take")
	flag.Parse()
	if err := run(context.Background(), *spec, *steps, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, spec string, steps int, out io.Writer) (err error) {
	dev, err := mr.Open(spec)
	if err != nil {
		return err
	}
	defer dev.Close()
	s, err := newSolver(dev)
	defer func() { err = errors.Join(err, s.Close()) }()
	if err != nil {
		return err
	}
	for range steps {
		if err := s.step(ctx); err != nil {
			return err
		}
	}
	cell, err := s.findPulse(ctx)
	if err != nil {
		return err
	}
	stats := s.pool.Stats()
	fmt.Fprintf(out, "after %d steps the pulse is at cell %d\n", s.steps, cell)
	fmt.Fprintf(out, "%d blocks, %d KiB live at the peak, %d stream waits\n",
		stats.Blocks.Added, stats.Live.Peak>>10, stats.StreamWaits)
	return nil
}
