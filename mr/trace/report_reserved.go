package trace

import "github.com/gpumr/gpumr/mr/trace/internal/report"

// reportLevels returns reserved levels for the page. A level that is below the live bytes, with unlisted ones counted,
// does not cover all of the program's memory, so it is marked as unknown.
func (t *Trace) reportLevels(levels []Level, unlisted int64) (reported []report.Level) {
	live, next := unlisted, 0
	for i, level := range levels {
		until := len(t.Events)
		if i+1 < len(levels) {
			until = min(until, levels[i+1].Event)
		}
		var most int64
		if level.Event >= until && i+1 < len(levels) {
			continue // the next level replaces it before any event
		}
		for ; next < until; next++ {
			switch e := &t.Events[next]; e.Action {
			case Allocate:
				live += e.Size
			case Free:
				live -= e.Size
			}
			if next >= level.Event {
				most = max(most, live)
			}
		}
		if level.Bytes < max(most, live) {
			level.Bytes = report.Unknown
		}
		reported = append(reported, report.Level{Event: level.Event, Bytes: level.Bytes})
	}
	return reported
}
