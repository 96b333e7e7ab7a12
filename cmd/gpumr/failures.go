package main

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/gpumr/gpumr/mr/trace"
)

// worstFailure returns the last of the refused requests that would have brought the live bytes highest.
func worstFailure(failures []trace.Failure) trace.Failure {
	return slices.MaxFunc(failures, func(a, b trace.Failure) int {
		return cmp.Or(cmp.Compare(uint64(a.Live)+uint64(a.Size), uint64(b.Live)+uint64(b.Size)), a.Event-b.Event)
	})
}

// describeFailures tells of the refused requests in a few lines: of the only one, or of the worst and the last.
func describeFailures(failures []trace.Failure) []string {
	if len(failures) == 0 {
		return nil
	}
	worst, last := worstFailure(failures), failures[len(failures)-1]
	switch total := count(len(failures), "request"); {
	case len(failures) == 1:
		return describeFailure("", last)
	case worst == last:
		return slices.Concat([]string{total}, describeFailure("the last: ", last))
	default:
		return slices.Concat([]string{total}, describeFailure("the worst: ", worst), describeFailure("the last: ", last))
	}
}

func describeFailure(prefix string, f trace.Failure) []string {
	when := ""
	if f.Time > 0 {
		when = fmt.Sprintf(", %v into the trace", f.Time.Round(time.Microsecond))
	}
	lines := []string{fmt.Sprintf("%s%s with %s live, at %s%s", prefix, size(f.Size), size(f.Live), f.Place, when)}
	if f.Site != "" {
		lines = append(lines, "  in "+plain(f.Site))
	}
	return lines
}
