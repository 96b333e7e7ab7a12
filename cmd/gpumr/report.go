package main

import (
	"context"
	"errors"
	"io"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/trace"
)

func (a *app) reportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "report [FILE] -o OUT.html",
		Short: "Draw a trace as one HTML page, and compare the resources on it",
		Long: `Draw a trace as one HTML page that needs no network: live and reserved bytes
over time, a map of the blocks, the largest holders at the peak, and how each
resource does on the same workload. With no FILE, read standard input.

OUT appears whole or not at all. It holds the trace's labels and source paths.

Resources:` + listResources(),
		Example: `  gpumr report snapshot.pickle -o report.html
  gpumr report --resource pool,paged --device cuda:0 rmm.csv.gz -o report.html`,
		Args: cobra.MaximumNArgs(1),
	}
	r := &replayer{input: a.newInput(cmd)}
	out, flags := a.newOutputFile(cmd), cmd.Flags()
	// The simulator is the default, since the program that the trace came from may still be using the GPU.
	flags.StringVar(&r.spec, "device", "sim", "where to replay: a `spec` such as gpu, cuda:0, hip:1 or metal")
	flags.Func("resource", "compare these `names`, with commas between (default on sim: the pools)", r.choose)
	flags.Func("capacity", "the simulator's `size` (default 80GiB), or a cap on a real GPU", r.setCapacity)
	completeFlag(cmd, "device", append(driver.Names(), "gpu")...)
	completeFlag(cmd, "resource", lineup.Names()...)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		path, err := r.pathFor(out, args)
		if err != nil {
			return err
		}
		return r.report(cmd.Context(), path, out)
	}
	return cmd
}

func (r *replayer) report(ctx context.Context, path string, out *outputFile) (err error) {
	if r.target, err = lineup.Open(r.spec, r.capacity); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.target.Close()) }()
	if r.resources == nil {
		// On the simulator the others would measure only the simulator, and slowly.
		r.resources = slices.DeleteFunc(slices.Clone(r.target.Resources()), func(resource lineup.Resource) bool {
			return !resource.Pooled && r.target.Simulated()
		})
	}
	t, err := r.read(ctx, path)
	if err != nil {
		return err
	}
	t.Name = filepath.Base(t.Name) // a report is passed around, and the folder means nothing elsewhere
	opts, err := r.compare(ctx, t)
	if err != nil {
		return err
	}
	return out.write(ctx, func(w io.Writer) error { return t.WriteReport(ctx, w, opts) })
}

// compare measures each resource, and finds its smallest device. It maps the blocks only of pools, since the simulator
// cannot tell where a real driver would put them.
func (r *replayer) compare(ctx context.Context, t *trace.Trace) (trace.ReportOptions, error) {
	outcomes := make([]outcome, len(r.resources))
	for i, resource := range r.resources {
		opts := trace.ReplayOptions{WarmTime: 50 * time.Millisecond, Timeline: resource.Pooled}
		if outcomes[i] = r.measure(ctx, t, resource, opts); ctx.Err() != nil {
			return trace.ReportOptions{}, ctx.Err()
		}
	}
	found, err := r.findSmallestDevices(ctx, t, outcomes)
	if err != nil {
		return trace.ReportOptions{}, err
	}
	opts := trace.ReportOptions{ReplayedOn: r.target.String(), Advice: found.advice()}
	for _, o := range outcomes {
		c := trace.Comparison{Name: o.Name, About: o.About, Result: o.Result, MinCapacity: o.capacity, Err: o.err}
		if !o.Pooled && r.target.Simulated() {
			c.About += "; a real driver takes more"
		}
		if o.err != nil {
			r.note("warning: " + o.Name + ": " + o.err.Error())
		}
		opts.Comparisons = append(opts.Comparisons, c)
	}
	return opts, nil
}
