// Compare replays the same traces on this library's pools and on the allocators of RMM, Thrust and PyTorch, in turns.
// It prints a summary, and how the library did against its targets. A full run also writes the README's table, and the
// results, the CSV file and the chart of docs/performance.md. That page says what it needs.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "compare:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	flags := flag.NewFlagSet("compare", flag.ContinueOnError)
	flags.SetOutput(stderr)
	quick := flags.Bool("quick", false, "make one short run of a few traces")
	contenderNames := flags.String("contenders", "", "run only these `names`, with commas between")
	traceNames := flags.String("traces", "", "run only these `names` of traces, or replay, streams or synthetic")
	rounds := flags.Int("rounds", 0, "time each contender on each trace `n` times (default 5)")
	noSearch := flags.Bool("no-search", false, "do not search for the smallest devices")
	root := flags.String("root", ".", "the repository's `folder`; only a full run writes there")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	if *rounds < 0 {
		return fmt.Errorf("the number of rounds, %d, is negative", *rounds)
	}
	peers, traces := os.Getenv("GPUMR_PEERS"), os.Getenv("GPUMR_TRACES")
	if peers == "" || traces == "" {
		return errors.New("set GPUMR_PEERS to the folder of built peers, and GPUMR_TRACES to that of real traces")
	}
	plan := fullPlan
	if *quick {
		plan = quickPlan
	}
	plan.rounds, plan.noSearch = cmp.Or(*rounds, plan.rounds), *noSearch
	if *contenderNames != "" {
		plan.contenders = strings.Split(*contenderNames, ",")
	}
	if *traceNames != "" {
		plan.workloads = strings.Split(*traceNames, ",")
	}
	full := plan.contenders == nil && plan.workloads == nil && !plan.noSearch && plan.rounds >= fullPlan.rounds
	if _, _, err := readPages(*root); full && err != nil { // now, and not after minutes of measuring
		return err
	}
	chosen, err := plan.choose(contenders(peers))
	if err != nil {
		return err
	}
	workloads, err := plan.load(ctx, traces, peers)
	if err != nil {
		return err
	}
	c := comparison{plan: plan, contenders: chosen, workloads: workloads}
	if err := c.measure(ctx, stderr); err != nil {
		return err
	}
	fmt.Fprintf(stdout, "%s\n%s\n", c.summary(), c.targetsTable())
	if !full {
		return c.writeCSV(stdout)
	}
	return c.publish(ctx, *root)
}
