package main

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/gpumr/gpumr/internal/lineup"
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

	ColdDriverCalls       int            `json:"cold_driver_calls"`
	ColdDriverAllocations int            `json:"cold_driver_allocations"`
	ColdCallsByName       lineup.Calls   `json:"cold_calls_by_name"`
	ColdModelledNs        *time.Duration `json:"cold_modelled_ns"` // null on a real GPU, and where prices are lacking
	ColdMeasuredNs        *time.Duration `json:"cold_measured_ns"` // null on the simulator
	WarmPeakReserved      int64          `json:"warm_peak_reserved"`
}

// coldTime returns the time of an outcome's cold pass: measured on a GPU, and modelled on the simulator. It returns
// nil if the price list cannot model the pass.
func (r *replayer) coldTime(o outcome) *time.Duration {
	switch calls := lineup.Calls(o.ColdCalls); {
	case !r.target.Simulated():
		return &o.ColdTime
	case calls.Modelled():
		return new(calls.ModelledTime())
	}
	return nil
}

// printLines prints a line for each resource that completed the trace.
func (r *replayer) printLines(t *trace.Trace, outcomes []outcome) error {
	s := t.Summary()
	for _, o := range outcomes {
		if o.err != nil {
			continue
		}
		cold := lineup.Calls(o.ColdCalls)
		line := replayLine{
			Trace: t.Name, Resource: o.Name, Allocations: s.Allocations, Frees: s.Frees,
			PeakLive: s.PeakLive, PeakReserved: o.PeakReserved, NsPerOp: math.Round(o.NsPerOp*100) / 100,
			ColdDriverCalls: cold.Total(), ColdDriverAllocations: cold.Allocations(), ColdCallsByName: cold,
			WarmPeakReserved: o.WarmPeakReserved,
		}
		if r.target.Simulated() {
			line.DriverCallsPerOp, line.ColdModelledNs = &o.DriverCallsPerOp, r.coldTime(o)
		} else {
			line.ColdMeasuredNs = r.coldTime(o)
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
		text += "The cold pass's time is modelled: its driver calls at prices published for real GPUs.\n" +
			"Warm times are measured, with a driver that is cheap to call and never fragments.\n"
	} else if r.minCapacity {
		text += "Driver calls and the smallest devices are found on a simulator with its abilities.\n"
	} else {
		text += "Driver calls are counted on a simulator with its abilities.\n"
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
	row := func(name, coldCalls, coldTime, reserved, warmTime, warmCalls, smallest string) {
		fmt.Fprintf(columns, "%-8s\t%s\t%s\t%s\t%s\t", name, coldCalls, coldTime, reserved, warmTime)
		if r.target.Simulated() {
			fmt.Fprintf(columns, "%s\t", warmCalls)
		}
		if r.minCapacity {
			fmt.Fprintf(columns, "%s\t", smallest)
		}
		fmt.Fprintln(columns)
	}
	coldHeading := "measured time"
	if r.target.Simulated() {
		coldHeading = "modelled time"
	}
	row("", "cold pass", "cold pass", "cold pass", "warm", "warm", "")
	row("resource", "driver calls", coldHeading, "peak reserved", "ns/op", "driver calls/op", "smallest device")
	for _, o := range outcomes {
		smallest := "-"
		if o.minCapacity > 0 {
			smallest = overLive(int64(o.minCapacity))
		}
		switch {
		case o.err == nil:
			coldTime := "no price"
			if d := r.coldTime(o); d != nil {
				coldTime = duration(*d)
			}
			row(o.Name, english.Sprintf("%d", lineup.Calls(o.ColdCalls).Total()), coldTime, overLive(o.PeakReserved),
				english.Sprintf("%.1f", o.NsPerOp), fmt.Sprintf("%.2f", o.DriverCallsPerOp), smallest)
		case errors.Is(o.err, mr.ErrOutOfMemory):
			row(o.Name, "-", "-", "out of memory", "-", "-", smallest)
		default:
			row(o.Name, "-", "-", "failed", "-", "-", smallest)
		}
	}
	_ = columns.Flush() // a strings.Builder never fails
	return text.String()
}
