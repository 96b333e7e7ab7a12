package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpumr/gpumr/mr/trace"
)

// A statsLine is one line of stats --json.
type statsLine struct {
	Trace   string       `json:"trace"`
	Format  trace.Format `json:"format"`
	Device  int          `json:"device"`
	Devices []int        `json:"devices,omitempty"`
	trace.Summary
	WorstFailure *trace.Failure `json:"worst_failure,omitempty"`
	LastFailure  *trace.Failure `json:"last_failure,omitempty"`
	Source       trace.Source   `json:"source"`
	Warnings     []string       `json:"warnings,omitempty"`
}

func statsLineOf(t *trace.Trace) statsLine {
	line := statsLine{
		Trace: t.Name, Format: t.Format, Device: t.Device, Devices: t.Devices, Summary: t.Summary(),
		Source: t.Source, Warnings: t.Warnings,
	}
	if failures := t.Failures(); len(failures) > 0 {
		line.WorstFailure, line.LastFailure = new(worstFailure(failures)), &failures[len(failures)-1]
	}
	return line
}

func (a *app) statsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "stats [FILE...]",
		Short: "Print the counts and peaks of traces",
		Long: `Print the counts and peaks of traces. With no FILE, read standard input.

Blocks that were live before a history began count as allocations.`,
		Example: `  gpumr stats snapshot.pickle
  gpumr stats --trace-device 1 profile.json.gz
  gpumr stats --json < rmm.csv`,
	}
	in := a.newInput(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print one JSON object a line, with sizes in bytes")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		paths, err := in.paths(args)
		if err != nil {
			return err
		}
		gap := ""
		return in.each(cmd.Context(), paths, func(t *trace.Trace) error {
			if *asJSON {
				return printJSON(a, statsLineOf(t))
			}
			text := gap + describeTrace(t)
			gap = "\n"
			return a.print(text)
		})
	}
	return cmd
}

var formatNames = map[trace.Format]string{
	trace.RMMLog:          "RMM log",
	trace.PyTorchSnapshot: "PyTorch memory snapshot",
	trace.PyTorchProfile:  "PyTorch profiler trace",
	trace.Minimalloc:      "minimalloc problem",
}

func describeTrace(t *trace.Trace) string {
	s := t.Summary()
	inBlocks := func(bytes int64, blocks int) string { return size(bytes) + " in " + count(blocks, "block") }
	const nameWidth = 21
	peak, reserved := size(s.PeakLive), "peak reserved"
	if s.PeakUnknown {
		peak, reserved = "unknown", "reserved at the end"
		s.PeakReserved = s.FinalReserved
	}
	recorded := "unknown"
	if s.PeakReserved > 0 {
		recorded = size(s.PeakReserved) + ", by the recorded allocator"
	}
	var text strings.Builder
	fmt.Fprintf(&text, "%s (%s)\n", plain(t.Name), formatNames[t.Format])
	for _, row := range []struct {
		known       bool
		name, value string
	}{
		{len(t.Devices) > 0, "device", fmt.Sprint(t.Device)},
		{true, "allocations", english.Sprintf("%d, of %s", s.Allocations, count(s.DistinctSizes, "size"))},
		{true, "frees", english.Sprint(s.Frees)},
		{s.Failures > 0, "refused", strings.Join(describeFailures(t.Failures()), fmt.Sprintf("\n  %*s", nameWidth, ""))},
		{true, "streams", english.Sprint(s.Streams)},
		{s.Duration > 0 && t.Format != trace.Minimalloc, "duration", s.Duration.Round(time.Microsecond).String()},
		{s.PreexistingBlocks > 0 && !s.PeakUnknown, "live at the start", inBlocks(s.PreexistingLive, s.PreexistingBlocks)},
		{true, "peak live", peak},
		{true, "live at the end", inBlocks(s.FinalLive, s.FinalBlocks)},
		{t.Source.UnlistedLive > 0, "also live, unlisted", size(t.Source.UnlistedLive)},
		{true, reserved, recorded},
	} {
		if row.known {
			fmt.Fprintf(&text, "  %-*s%s\n", nameWidth, row.name, row.value)
		}
	}
	return text.String()
}
