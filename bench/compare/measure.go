package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

// A plan says how much to measure.
type plan struct {
	rounds   int
	warmTime time.Duration
	only     []string // the workloads to run; nil means all
}

var (
	fullPlan  = plan{rounds: 5, warmTime: 60 * time.Millisecond}
	quickPlan = plan{rounds: 1, warmTime: time.Millisecond, only: []string{"attention", "lm-infer", "pair"}}
)

const (
	leastPeak  = 100 * units.MiB // below it, a ratio shows only the size of an allocator's first chunk
	manyBlocks = 50_000          // with more live blocks, one pass takes some peers seconds
)

// Pages are counted on devices that are so many times the live peak, for these two contenders.
var (
	smallDeviceFactors = []float64{1.02, 1.10}
	pagers             = []string{"paged", "torch-expandable"}
)

// A workload is a trace, with what has been measured on it.
type workload struct {
	name, path string
	real       bool
	trace      *trace.Trace
	ops        int
	peakLive   int64

	samples       map[string][]sample       // by contender, one a round; only the first has a smallest capacity
	onSmallDevice map[smallDeviceRun]sample // one that ran out of memory is absent
}

type smallDeviceRun struct {
	contender string
	factor    float64
}

type comparison struct {
	plan
	contenders []contender
	workloads  []*workload
}

// load reads the real traces, and then the synthetic ones that come with the peers.
func (p plan) load(ctx context.Context, traces, peers string) (workloads []*workload, err error) {
	for i, dir := range []string{filepath.Join(traces, "replay"), filepath.Join(peers, "traces")} {
		files, err := os.ReadDir(dir)
		if err != nil {
			return nil, err
		}
		for _, file := range files {
			name, _, isLog := strings.Cut(file.Name(), ".csv")
			if !isLog || p.only != nil && !slices.Contains(p.only, name) {
				continue
			}
			w := &workload{name: name, path: filepath.Join(dir, file.Name()), real: i == 0}
			if err := w.read(ctx); err != nil {
				return nil, err
			}
			if !w.real || w.peakLive > leastPeak {
				workloads = append(workloads, w)
			}
		}
		if len(workloads) == 0 {
			return nil, fmt.Errorf("%s has no trace to compare on", dir)
		}
	}
	return workloads, nil
}

func (w *workload) read(ctx context.Context) error {
	file, err := os.Open(w.path)
	if err != nil {
		return err
	}
	defer file.Close()
	if w.trace, err = trace.Read(ctx, file, trace.ReadOptions{Name: w.path}); err != nil {
		return err
	}
	s := w.trace.Summary()
	w.ops, w.peakLive = s.Allocations+s.Frees, s.PeakLive
	return nil
}

func (c *comparison) measure(ctx context.Context, log io.Writer) error {
	for _, w := range c.workloads {
		w.samples, w.onSmallDevice = map[string][]sample{}, map[smallDeviceRun]sample{}
	}
	// Rounds are the outer loop, so that a busy moment spoils one sample of a trace and not all of them.
	for round := range c.rounds {
		fmt.Fprintf(log, "round %d of %d:", round+1, c.rounds)
		for _, w := range c.workloads {
			fmt.Fprint(log, " ", w.name)
			for _, who := range c.contenders {
				if err := c.takeTurn(ctx, w, who, round); err != nil {
					return fmt.Errorf("%s on %s: %w", who.name, w.name, err)
				}
			}
		}
		fmt.Fprintln(log)
	}
	return nil
}

func (c *comparison) takeTurn(ctx context.Context, w *workload, who contender, round int) error {
	hasManyBlocks := w.trace.Slots > manyBlocks
	if hasManyBlocks && !who.ours && (round > 0 || who.name == "rmm-pool-whole") {
		return nil
	}
	s, err := who.run(ctx, w, job{lineup.DefaultCapacity, c.warmTime, round == 0 && !hasManyBlocks})
	if err != nil {
		return err
	}
	w.samples[who.name] = append(w.samples[who.name], s)
	if round > 0 || !w.real || !slices.Contains(pagers, who.name) {
		return nil
	}
	for _, factor := range smallDeviceFactors {
		s, err := who.run(ctx, w, job{capacity: int(factor * float64(w.peakLive)), warmTime: c.warmTime})
		if err == nil {
			w.onSmallDevice[smallDeviceRun{who.name, factor}] = s
		} else if !errors.Is(err, mr.ErrOutOfMemory) {
			return err
		}
	}
	return nil
}
