package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpumr/gpumr/internal/bytesize"
	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/trace"
)

// A replayer is the replay command.
type replayer struct {
	*input
	spec        string
	capacity    int
	resources   []lineup.Resource
	warmTime    time.Duration
	minCapacity bool
	asJSON      bool
	pricesPath  string

	target lineup.Target
	prices *lineup.PriceList // nil for the published ones
}

// An outcome is how one resource did on one trace.
type outcome struct {
	lineup.Resource
	trace.Result
	fit
	err error
}

func (a *app) replayCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "replay [FILE...]",
		Short: "Run traces through each resource, and compare speed and memory",
		Long: `Run traces through each resource, and compare speed and memory. With no FILE,
run two generated workloads: a training loop, and serving on several streams.

A cold pass gives the driver calls that a resource needs to grow, their time,
and the peak of reserved bytes. On a GPU that time is measured, and on the
simulator it is modelled from published prices, or from those that the GPU
check measured on your card. The median of the warm passes after it gives the
time for one allocation or free.

The smallest device also counts the requests that the recorded allocator
refused, and the memory that the file knows of but does not list.

Resources:` + listResources(),
		Example: `  gpumr replay
  gpumr replay --min-capacity snapshot.pickle
  gpumr replay --prices prices.csv snapshot.pickle
  gpumr replay --json --device sim --resource pool --capacity 24GiB rmm.csv.gz`,
	}
	r := &replayer{input: a.newInput(cmd)}
	flags := cmd.Flags()
	flags.StringVar(&r.spec, "device", "gpu,sim", "where to replay: a `spec` such as cuda:0, hip:1, metal or sim")
	flags.Func("resource", "run only these `names`, with commas between (default: all that suit the device)", r.choose)
	flags.Func("capacity", "the simulator's `size` (default 80GiB), or a cap on a real GPU", r.setCapacity)
	flags.BoolVar(&r.minCapacity, "min-capacity", false, "find the smallest device that each resource fits, and advise")
	flags.DurationVar(&r.warmTime, "warm-time", 200*time.Millisecond, "how long to go on with warm passes")
	flags.Func("prices", "model driver calls at the prices in this CSV `file` (default: published ones)", r.setPrices)
	flags.BoolVar(&r.asJSON, "json", false, "print one JSON object a line, with sizes in bytes")
	completeFlag(cmd, "device", append(driver.Names(), "gpu")...)
	completeFlag(cmd, "resource", lineup.Names()...)
	cmd.RunE = func(cmd *cobra.Command, paths []string) error {
		return r.run(cmd.Context(), paths, cmd.Flags().Changed("device"))
	}
	return cmd
}

func listResources() (text string) {
	for _, r := range lineup.All {
		text += fmt.Sprintf("\n  %-9s%s", r.Name, r.About)
	}
	return text
}

func (r *replayer) choose(names string) error {
	for name := range strings.SplitSeq(names, ",") {
		resource, err := lineup.Named(strings.TrimSpace(name))
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(r.resources, func(old lineup.Resource) bool { return old.Name == resource.Name }) {
			r.resources = append(r.resources, resource)
		}
	}
	return nil
}

func (r *replayer) setCapacity(text string) (err error) {
	if r.capacity, err = bytesize.Parse(text); err == nil && r.capacity == 0 {
		return errors.New("a capacity must be above 0")
	}
	return err
}

func (r *replayer) setPrices(path string) error {
	if r.pricesPath = path; path == "" {
		return errors.New("name a price file")
	}
	return nil
}

func (r *replayer) run(ctx context.Context, paths []string, deviceNamed bool) (err error) {
	if r.warmTime < 0 {
		return usageError(fmt.Sprintf("the warm time %q is negative", r.warmTime))
	}
	if r.pricesPath == standardStream && slices.Contains(paths, standardStream) {
		return errStdinTwice
	}
	if r.pricesPath != "" {
		if r.prices, err = readFile(ctx, r.app, r.pricesPath, lineup.ReadPrices); err != nil {
			return err
		}
	}
	if r.target, err = lineup.Open(r.spec, r.capacity); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.target.Close()) }()
	if r.resources == nil {
		r.resources = r.target.Resources()
	}
	if !r.asJSON {
		err = r.print(r.heading(deviceNamed))
	} else if !deviceNamed {
		r.note("replaying on " + r.target.String())
	}
	if err != nil {
		return err
	}
	if len(paths) > 0 {
		return r.each(ctx, paths, func(t *trace.Trace) error { return r.replay(ctx, t) })
	}
	if err := r.replay(ctx, trace.GenerateTraining(12)); err != nil {
		return err
	}
	return r.replay(ctx, trace.GenerateServing(100))
}

// replay runs one trace on every resource and prints the outcomes. A resource that fails does not stop the others.
func (r *replayer) replay(ctx context.Context, t *trace.Trace) (err error) {
	outcomes := make([]outcome, len(r.resources))
	for i, resource := range r.resources {
		o := r.measure(ctx, t, resource, trace.ReplayOptions{WarmTime: r.warmTime})
		// A GPU does not count its calls, and looking up their prices would slow the passes that are timed.
		if o.err == nil && (!r.target.Simulated() || r.prices != nil) {
			model, err := r.target.WithPrices(r.prices).ModelColdPass(ctx, t, resource, r.showing("modelling "+o.Name))
			o.ColdCalls, o.ColdDriverTime, o.err = model.ColdCalls, model.ColdDriverTime, err
		}
		outcomes[i] = o
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	var found *sizing // nil unless the smallest devices were asked for
	if r.minCapacity {
		if found, err = r.findSmallestDevices(ctx, t, outcomes); err != nil {
			return err
		}
	}
	if r.asJSON {
		err = r.printLines(t, outcomes, found)
	} else {
		err = r.print(r.table(t, outcomes, found))
	}
	for _, o := range outcomes {
		if o.err != nil {
			r.fail(fmt.Errorf("%s on %s: %w", plain(t.Name), o.Name, o.err))
		}
	}
	if err != nil || found == nil {
		return err
	}
	switch advice := strings.Join(found.advice(), "\n"); {
	case advice == "":
		return nil
	case r.asJSON:
		r.note(plain(t.Name) + ": " + advice)
		return nil
	default:
		return r.print("\n  " + plainLines(advice, "  ") + "\n")
	}
}

// measure replays a trace with at least one warm pass.
func (r *replayer) measure(
	ctx context.Context, t *trace.Trace, resource lineup.Resource, opts trace.ReplayOptions,
) outcome {
	o := outcome{Resource: resource}
	opts.WarmPasses, opts.Progress = 1, r.showing("replaying on "+resource.Name)
	o.Result, o.err = r.target.Replay(ctx, t, resource, opts)
	return o
}

// showing returns a [trace.ReplayOptions.Progress] for a stage of the work.
func (a *app) showing(stage string) func(pass int, done float64) {
	return func(pass int, done float64) {
		a.progress.show(func() string { return fmt.Sprintf("%s: pass %d, %.0f%%", stage, pass+1, 100*done) })
	}
}
