package main

import (
	"encoding/csv"
	"io"
	"strconv"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// csvMetrics are the figures of a run on the large device, with the digits that each keeps after the point.
var csvMetrics = []struct {
	name   string
	digits int
	of     metric
}{
	{"priced_job_ms", 2, pricedJob},
	{"cold_driver_allocations", 0, coldAllocations},
	{"warm_ns_per_operation", 1, nsPerOp},
	{"cold_reserved_over_live_peak", 4, reserved},
	{"job_reserved_over_live_peak", 4, reservedInJob},
	{"smallest_device_over_live_peak", 4, smallestDevice},
}

// writeCSV writes a row for each contender, workload and size of device. A figure that was not taken is left empty.
func (c *comparison) writeCSV(out io.Writer) error {
	header := []string{"set", "trace", "streams", "operations", "live_peak_bytes", "allocator", "device_bytes", "outcome"}
	for _, m := range csvMetrics {
		header = append(header, m.name)
	}
	rows := [][]string{append(header, "map_calls_per_warm_pass", "moved_bytes_per_warm_pass")}
	for _, w := range c.workloads {
		for _, who := range c.contenders {
			if !w.isTooSlowFor(who, 0) {
				rows = append(rows, w.largeDeviceRow(who))
			}
			if c.runsOnSmallDevices(w, who) && len(w.samples[who.name]) > 0 {
				for _, factor := range smallDeviceFactors {
					rows = append(rows, w.smallDeviceRow(who, factor))
				}
			}
		}
	}
	return csv.NewWriter(out).WriteAll(rows)
}

func (w *workload) largeDeviceRow(who contender) []string {
	row := w.startRow(who, lineup.DefaultCapacity, len(w.samples[who.name]) > 0)
	for _, m := range csvMetrics {
		cell := ""
		if f := m.of(w, who); f > 0 {
			cell = strconv.FormatFloat(f, 'f', m.digits, 64)
		}
		row = append(row, cell)
	}
	return append(row, "", "")
}

func (w *workload) smallDeviceRow(who contender, factor float64) []string {
	s, completed := w.onSmallDevice[smallDeviceRun{who.name, factor}]
	row := append(w.startRow(who, w.smallCapacity(factor), completed), make([]string, len(csvMetrics))...)
	var mapCalls, moved string
	if completed {
		mapCalls = strconv.FormatFloat(float64(s.WarmCalls.To(sim.CallMap))/float64(s.WarmPasses), 'f', 2, 64)
	}
	if completed && who.ours {
		moved = strconv.FormatFloat(s.moved, 'f', 0, 64)
	}
	return append(row, mapCalls, moved)
}

func (w *workload) startRow(who contender, capacity int, completed bool) []string {
	outcome := "out of memory"
	if completed {
		outcome = "completed"
	}
	return []string{
		string(w.set), w.name, strconv.Itoa(w.streams), strconv.Itoa(w.ops), strconv.FormatInt(w.peakLive, 10),
		who.name, strconv.Itoa(capacity), outcome,
	}
}
