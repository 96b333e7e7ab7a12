package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr"
)

// A plan says how much to measure.
type plan struct {
	rounds     int
	warmTime   time.Duration
	contenders []string // those to run; nil means all
	workloads  []string // likewise, each by its own name or by its set's
	noSearch   bool     // run nothing on small devices
}

var (
	fullPlan  = plan{rounds: 5, warmTime: 60 * time.Millisecond}
	quickPlan = plan{
		rounds: 1, warmTime: time.Millisecond,
		workloads: []string{"attention", "lm-infer", "fsdp2-train-3-streams", "pair"},
	}
)

const (
	jobPasses   = 100    // the warm passes of the priced job
	leastPasses = 5      // in a run that is only timed, so that its median pass is not one in which a pool still grows
	manyBlocks  = 50_000 // with more live blocks, one pass takes some peers seconds
)

// Pages are counted on devices that are so many times the live peak, for these two contenders.
var (
	smallDeviceFactors = []float64{1.02, 1.10}
	pagers             = []string{"paged", "torch-expandable"}
)

type smallDeviceRun struct {
	contender string
	factor    float64
}

type comparison struct {
	plan       plan
	contenders []contender
	workloads  []*workload
}

// choose returns the contenders that the plan names.
func (p plan) choose(all []contender) ([]contender, error) {
	if p.contenders == nil {
		return all, nil
	}
	var names []string
	for _, who := range all {
		names = append(names, who.name)
	}
	isLeftOut := func(who contender) bool { return !slices.Contains(p.contenders, who.name) }
	return slices.DeleteFunc(all, isLeftOut), checkNames("contender", p.contenders, names)
}

func checkNames(kind string, chosen, known []string) error {
	for _, name := range chosen {
		if !slices.Contains(known, name) {
			return fmt.Errorf("unknown %s %q; try %s", kind, name, strings.Join(known, ", "))
		}
	}
	return nil
}

func (c *comparison) measure(ctx context.Context, log io.Writer) error {
	for _, w := range c.workloads {
		w.samples, w.onSmallDevice = map[string][]sample{}, map[smallDeviceRun]sample{}
	}
	// Rounds are the outer loop, so that a busy moment spoils one sample of a trace and not all of them.
	for round := range c.plan.rounds {
		fmt.Fprintf(log, "round %d of %d:", round+1, c.plan.rounds)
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

// takeTurn runs a contender once. In the first round it runs the priced job itself, so that a call which a pool makes
// only while it settles counts once. Calls are the same in every run, so the other rounds only time the passes.
func (c *comparison) takeTurn(ctx context.Context, w *workload, who contender, round int) error {
	if w.isTooSlowFor(who, round) {
		return nil
	}
	if round > 0 && len(w.samples[who.name]) == 0 { // it ran out of memory
		return nil
	}
	t := trial{lineup.DefaultCapacity, leastPasses, c.plan.warmTime, round == 0 && c.searches(w)}
	if w.set == synthetic {
		t.warmPasses = 1
	} else if round == 0 {
		t.warmPasses, t.warmTime = jobPasses, 0
	}
	s, err := who.run(ctx, w, t)
	if errors.Is(err, mr.ErrOutOfMemory) && round == 0 {
		return nil // the tables show a dash
	} else if err != nil {
		return err
	}
	w.samples[who.name] = append(w.samples[who.name], s)
	if round == 0 && c.runsOnSmallDevices(w, who) {
		return c.runOnSmallDevices(ctx, w, who)
	}
	return nil
}

func (w *workload) isTooSlowFor(who contender, round int) bool {
	return w.trace.Slots > manyBlocks && !who.ours && (round > 0 || who.name == "rmm-pool-whole")
}

// searches reports whether the smallest device is sought for a workload.
func (c *comparison) searches(w *workload) bool {
	return w.trace.Slots <= manyBlocks && !c.plan.noSearch
}

func (c *comparison) runsOnSmallDevices(w *workload, who contender) bool {
	return c.searches(w) && w.set == oneStream && slices.Contains(pagers, who.name)
}

func (w *workload) smallCapacity(factor float64) int { return int(factor * float64(w.peakLive)) }

func (c *comparison) runOnSmallDevices(ctx context.Context, w *workload, who contender) error {
	for _, factor := range smallDeviceFactors {
		s, err := who.run(ctx, w, trial{capacity: w.smallCapacity(factor), warmPasses: 1, warmTime: c.plan.warmTime})
		if err == nil {
			w.onSmallDevice[smallDeviceRun{who.name, factor}] = s
		} else if !errors.Is(err, mr.ErrOutOfMemory) {
			return err
		}
	}
	return nil
}
