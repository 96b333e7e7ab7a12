package main

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"text/tabwriter"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

// A replayLine is one line of replay --json. Scripts rely on its form.
type replayLine struct {
	Trace            string   `json:"trace"`
	Resource         string   `json:"resource"`
	Allocations      int      `json:"allocations"`
	Frees            int      `json:"frees"`
	PeakLive         int64    `json:"peak_live"`
	PeakReserved     int64    `json:"peak_reserved"`
	NsPerOp          float64  `json:"ns_per_op"`
	DriverCallsPerOp *float64 `json:"driver_calls_per_op"` // null on a real GPU
	MinCapacity      *int     `json:"min_capacity,omitempty"`
}

// printLines prints a line for each resource that completed the trace.
func (r *replayer) printLines(t *trace.Trace, outcomes []outcome) error {
	s := t.Summary()
	for _, o := range outcomes {
		if o.err != nil {
			continue
		}
		line := replayLine{
			Trace: t.Name, Resource: o.Name, Allocations: s.Allocations, Frees: s.Frees,
			PeakLive: s.PeakLive, PeakReserved: o.PeakReserved, NsPerOp: math.Round(o.NsPerOp*100) / 100,
		}
		if r.target.Simulated() {
			line.DriverCallsPerOp = &o.DriverCallsPerOp
		}
		if r.minCapacity {
			line.MinCapacity = &o.minCapacity
		}
		if err := printJSON(r.app, line); err != nil {
			return err
		}
	}
	return nil
}

// heading says which device was taken, and how to read its figures.
func (r *replayer) heading(deviceNamed bool) string {
	text := "Device: " + plain(r.target.String()) + "\n"
	if r.target.Simulated() && !deviceNamed {
		text += "No GPU was found; 'gpumr devices' says why.\n"
	}
	if r.target.Simulated() {
		text += "Driver calls cost less here than on a GPU, and the driver never fragments.\n"
	} else if r.minCapacity {
		text += "The smallest devices are found on a simulator with its abilities.\n"
	}
	return text
}

func (r *replayer) table(t *trace.Trace, outcomes []outcome) string {
	s := t.Summary()
	var text strings.Builder
	name := plain(t.Name)
	if t.Format == "" {
		name += " (generated)"
	}
	fmt.Fprintf(&text, "\n%s\n%s and %s on %s; peak live %s\n", name,
		count(s.Allocations, "allocation"), count(s.Frees, "free"), count(s.Streams, "stream"), size(s.PeakLive))
	if unlisted := t.Source.UnlistedLive; unlisted > 0 {
		fmt.Fprintf(&text, "The profile leaves out %s that was live throughout.\n", size(unlisted))
	}
	overLive := func(bytes int64) string {
		return fmt.Sprintf("%s (%.2fx)", size(bytes), float64(bytes)/float64(max(s.PeakLive, 1)))
	}

	text.WriteString("\n")
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', tabwriter.AlignRight)
	row := func(name, reserved, time, calls, smallest string) {
		fmt.Fprintf(columns, "%-8s\t%s\t%s\t", name, reserved, time)
		if r.target.Simulated() {
			fmt.Fprintf(columns, "%s\t", calls)
		}
		if r.minCapacity {
			fmt.Fprintf(columns, "%s\t", smallest)
		}
		fmt.Fprintln(columns)
	}
	row("resource", "peak reserved", "ns/op", "driver calls/op", "smallest device")
	for _, o := range outcomes {
		smallest := "-"
		if o.minCapacity > 0 {
			smallest = overLive(int64(o.minCapacity))
		}
		switch {
		case o.err == nil:
			row(o.Name, overLive(o.PeakReserved), english.Sprintf("%.1f", o.NsPerOp),
				fmt.Sprintf("%.2f", o.DriverCallsPerOp), smallest)
		case errors.Is(o.err, mr.ErrOutOfMemory):
			row(o.Name, "out of memory", "-", "-", smallest)
		default:
			row(o.Name, "failed", "-", "-", smallest)
		}
	}
	_ = columns.Flush() // a strings.Builder never fails
	return text.String()
}
