// Compare replays the same traces on this library's pools and on the allocators of RMM, Thrust and PyTorch, in turns,
// and writes the tables and the chart of docs/performance.md. That page says what it needs.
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
	"path/filepath"
	"strings"

	"github.com/gpumr/gpumr/internal/atomicfile"
)

// The tables replace what is between these lines of the page.
const (
	beginMarker = "<!-- go run ./bench/compare writes from here -->\n"
	endMarker   = "<!-- to here -->\n"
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
	docs := flags.String("docs", "docs", "the `folder` of the page and the chart; only a full run writes them")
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
	if _, _, err := readPage(*docs); full && err != nil { // now, and not after minutes of measuring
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
	fmt.Fprint(stdout, c.tables())
	if !full {
		return nil
	}
	return c.publish(ctx, *docs)
}

// readPage returns the hand-written parts of the page, with the markers.
func readPage(docs string) (before, after string, err error) {
	path := filepath.Join(docs, "performance.md")
	page, err := os.ReadFile(path)
	if err != nil {
		return "", "", err
	}
	before, rest, _ := strings.Cut(string(page), beginMarker)
	_, after, found := strings.Cut(rest, endMarker)
	if !found {
		return "", "", fmt.Errorf("%s lacks the lines %q and %q", path, beginMarker, endMarker)
	}
	return before + beginMarker, endMarker + after, nil
}

func (c *comparison) publish(ctx context.Context, docs string) error {
	before, after, err := readPage(docs)
	if err != nil {
		return err
	}
	write := func(name, text string) error {
		return atomicfile.Write(ctx, filepath.Join(docs, name), func(w io.Writer) error {
			_, err := io.WriteString(w, text)
			return err
		})
	}
	return errors.Join(write("performance.md", before+"\n"+c.tables()+after), write("performance.svg", c.chart()))
}
