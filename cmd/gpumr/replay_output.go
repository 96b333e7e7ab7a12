package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

// A lineHead is what every line of replay --json has. Scripts rely on the form of the lines.
type lineHead struct {
	Trace       string `json:"trace"`
	Resource    string `json:"resource"`
	Allocations int    `json:"allocations"`
	Frees       int    `json:"frees"`
	Failures    int    `json:"failures,omitempty"`
	PeakLive    int64  `json:"peak_live"`
	PeakUnknown bool   `json:"peak_unknown,omitempty"`
	MinCapacity *int   `json:"min_capacity,omitempty"`
	LowerBound  bool   `json:"min_capacity_is_lower_bound,omitempty"`
}

// An unfinishedLine is for a resource that ran out of memory, but whose smallest device was found.
type unfinishedLine struct {
	lineHead
	Error string `json:"error"`
}

// A replayLine is for a resource that completed the trace.
type replayLine struct {
	lineHead
	PeakReserved     int64    `json:"peak_reserved"`
	NsPerOp          float64  `json:"ns_per_op"`
	DriverCallsPerOp *float64 `json:"driver_calls_per_op"` // null on a real GPU

	ColdDriverCalls       int            `json:"cold_driver_calls"`
	ColdDriverAllocations int            `json:"cold_driver_allocations"`
	ColdCallsByName       lineup.Calls   `json:"cold_calls_by_name"`
	ColdModelledNs        *time.Duration `json:"cold_modelled_ns"` // null where Prices is, and for the driver's own pool
	ColdMeasuredNs        *time.Duration `json:"cold_measured_ns"` // null on the simulator
	WarmPeakReserved      int64          `json:"warm_peak_reserved"`

	Prices        *string  `json:"prices"` // "published" or the file's name; null on a real GPU with no file
	PricesLacking []string `json:"prices_lacking,omitempty"`
}

// showsModelledTime reports whether the output has the cold pass's modelled time. On a GPU, other cards' prices would
// add nothing to the measured time, but the user's own show how good the model is.
func (r *replayer) showsModelledTime() bool { return r.target.Simulated() || r.prices != nil }

// modelledTime returns the time of the cold pass's driver calls, or nil if prices cannot model the pass.
func (o outcome) modelledTime() *time.Duration {
	if !lineup.Calls(o.ColdCalls).Modelled() {
		return nil
	}
	return &o.ColdDriverTime
}

// printLines prints a line for each resource that completed the trace, or that has a smallest device.
func (r *replayer) printLines(t *trace.Trace, outcomes []outcome, found *sizing) (err error) {
	s := t.Summary()
	for _, o := range outcomes {
		head := lineHead{
			Trace: t.Name, Resource: o.Name, Allocations: s.Allocations, Frees: s.Frees, Failures: s.Failures,
			PeakLive: s.PeakLive, PeakUnknown: s.PeakUnknown,
		}
		if found != nil && found.searchable() {
			head.MinCapacity, head.LowerBound = &o.capacity, found.lowerBound()
		}
		if o.err == nil {
			err = printJSON(r.app, r.lineOf(head, o))
		} else if o.capacity > 0 {
			err = printJSON(r.app, unfinishedLine{head, o.err.Error()})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *replayer) lineOf(head lineHead, o outcome) replayLine {
	cold := lineup.Calls(o.ColdCalls)
	line := replayLine{
		lineHead: head, PeakReserved: o.PeakReserved, NsPerOp: math.Round(o.NsPerOp*100) / 100,
		ColdDriverCalls: cold.Total(), ColdDriverAllocations: cold.Allocations(), ColdCallsByName: cold,
		WarmPeakReserved: o.WarmPeakReserved,
	}
	if r.target.Simulated() {
		line.DriverCallsPerOp = &o.DriverCallsPerOp
	} else {
		line.ColdMeasuredNs = &o.ColdTime
	}
	if r.showsModelledTime() {
		line.ColdModelledNs, line.Prices = o.modelledTime(), new("published")
	}
	if r.prices != nil {
		line.Prices, line.PricesLacking = &r.prices.Name, r.prices.Lacking()
	}
	return line
}

// heading says which device was taken, and how to read its figures.
func (r *replayer) heading(deviceNamed bool) string {
	text := "Device: " + plain(r.target.String()) + "\n"
	if r.target.Simulated() && !deviceNamed {
		text += "No GPU was found; 'gpumr devices' says why.\n"
	}
	if r.prices != nil {
		text += describePrices(r.prices)
	} else if r.target.Simulated() {
		text += "The cold pass's time is modelled: its driver calls at prices published for real GPUs.\n"
	}
	if r.target.Simulated() {
		text += "Warm times are measured, with a driver that is cheap to call and never fragments.\n"
	} else if r.minCapacity {
		text += "Driver calls and the smallest devices are found on a simulator with its abilities.\n"
	} else {
		text += "Driver calls are counted on a simulator with its abilities.\n"
	}
	return text
}

// describePrices says where the prices of a file come from, and which calls it lacks.
func describePrices(list *lineup.PriceList) string {
	text := "The cold pass's modelled time is its driver calls at the prices in " + plain(list.Name) + ".\n"
	if source := list.Source(); source != "" {
		text += fmt.Sprintf("Their source: %.200s\n", plain(source))
	}
	if lacking := list.Lacking(); len(lacking) > 0 {
		text += "Published prices stand in for what it lacks: " + strings.Join(lacking, ", ") + ".\n"
	}
	return text
}

// introduce names a trace, and says what a replay of it leaves out.
func introduce(t *trace.Trace, s trace.Summary, found *sizing) string {
	name, peak := plain(t.Name), "peak live "+size(s.PeakLive)
	if t.Format == "" {
		name += " (generated)"
	}
	if s.PeakUnknown {
		peak = size(s.FinalLive) + " live at the snapshot; the peak is unknown"
	}
	text := fmt.Sprintf("\n%s\n%s and %s on %s; %s\n", name,
		count(s.Allocations, "allocation"), count(s.Frees, "free"), count(s.Streams, "stream"), peak)
	if unlisted := t.Source.UnlistedLive; unlisted > 0 {
		text += fmt.Sprintf("The profile does not list a further %s that was live throughout.\n", size(unlisted))
	}
	if s.Failures > 0 {
		text += "Refused: " + strings.Join(describeFailures(t.Failures()), "\n  ") + "\n"
	}
	switch {
	case found != nil && found.demand.Peak > s.PeakLive:
		text += fmt.Sprintf("Only the smallest device counts all that the program wanted, which peaks at %s.\n",
			size(found.demand.Peak))
	case found == nil && (s.Failures > 0 || t.Source.UnlistedLive > 0):
		text += "The table leaves that out; --min-capacity counts it.\n"
	}
	return text
}

// overPeak shows a size, and its ratio to a peak unless that is 0.
func overPeak(bytes, peak int64) string {
	if peak == 0 {
		return size(bytes)
	}
	return fmt.Sprintf("%s (%.2fx)", size(bytes), float64(bytes)/float64(peak))
}

func (r *replayer) table(t *trace.Trace, outcomes []outcome, found *sizing) string {
	s := t.Summary()
	var text strings.Builder
	text.WriteString(introduce(t, s, found))
	text.WriteString("\n")
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', tabwriter.AlignRight)
	row := func(name, coldCalls, modelled, measured, reserved, warmTime, warmCalls, smallest string) {
		fmt.Fprintf(columns, "%-8s\t%s\t", name, coldCalls)
		if r.showsModelledTime() {
			fmt.Fprintf(columns, "%s\t", modelled)
		}
		if !r.target.Simulated() {
			fmt.Fprintf(columns, "%s\t", measured)
		}
		fmt.Fprintf(columns, "%s\t%s\t", reserved, warmTime)
		if r.target.Simulated() {
			fmt.Fprintf(columns, "%s\t", warmCalls)
		}
		if r.minCapacity {
			fmt.Fprintf(columns, "%s\t", smallest)
		}
		fmt.Fprintln(columns)
	}
	row("", "cold pass", "cold pass", "cold pass", "cold pass", "warm", "warm", "")
	row("resource", "driver calls", "modelled time", "measured time", "peak reserved", "ns/op", "driver calls/op",
		"smallest device")
	for _, o := range outcomes {
		smallest := "-"
		if o.capacity > 0 {
			smallest = overPeak(int64(o.capacity), found.demand.Peak)
		}
		switch {
		case o.err == nil:
			modelled := "no price"
			if d := o.modelledTime(); d != nil {
				modelled = duration(*d)
			}
			row(o.Name, english.Sprintf("%d", lineup.Calls(o.ColdCalls).Total()), modelled, duration(o.ColdTime),
				overPeak(o.PeakReserved, s.PeakLive), english.Sprintf("%.1f", o.NsPerOp),
				fmt.Sprintf("%.2f", o.DriverCallsPerOp), smallest)
		case errors.Is(o.err, mr.ErrOutOfMemory):
			row(o.Name, "-", "-", "-", "out of memory", "-", "-", smallest)
		default:
			row(o.Name, "-", "-", "-", "failed", "-", "-", smallest)
		}
	}
	_ = columns.Flush() // a strings.Builder never fails
	unpooled := slices.DeleteFunc(slices.Clone(outcomes), func(o outcome) bool { return o.Pooled || o.capacity == 0 })
	if len(unpooled) > 0 && found.ranked[0].Pooled { // otherwise the advice says it
		text.WriteString("  " + expectMore(unpooled) + "\n")
	}
	return text.String()
}
