package trace

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpumr/gpumr/internal/units"
)

// largestRequest is far more than any device has, and well within the simulator's address space.
const largestRequest = 4 * units.TiB

// A Failure is a request that the recorded allocator refused.
type Failure struct {
	Event int           `json:"event"` // index into Trace.Events
	Size  int64         `json:"size"`
	Time  time.Duration `json:"time_ns"`
	Live  int64         `json:"live"`           // at that moment, with the memory that the source does not list
	Place string        `json:"place"`          // in the source, such as "line 3"
	Site  string        `json:"site,omitempty"` // the program's own function and line, if the source has stacks

	// Final says that nothing was allocated after it, so the recorded run ended there.
	Final bool `json:"final"`
	// Retried says that the next allocation was of its size, give or take rounding.
	Retried bool `json:"retried"`
	// Impossible says that it was for more than 4 TiB, which no device has. A negative size looks like that.
	Impossible bool `json:"impossible"`
}

// Failures returns the requests that the recorded allocator refused, in order. An invalid trace has none.
func (t *Trace) Failures() (failures []Failure) {
	if t == nil || !slices.ContainsFunc(t.Events, func(e Event) bool { return e.Action == Fail }) || t.validate() != nil {
		return nil
	}
	live, answered, siteOf := t.unlisted(t.Summary()), 0, t.callSites()
	for i := range t.Events {
		switch e := &t.Events[i]; e.Action {
		case Allocate:
			live += e.Size
			for ; answered < len(failures); answered++ {
				f := &failures[answered]
				f.Final, f.Retried = false, sameRequest(f.Size, e.Size)
			}
		case Free:
			live -= e.Size
		default:
			failures = append(failures, Failure{
				Event: i, Size: e.Size, Time: e.Time, Live: live, Place: t.place(i), Site: siteOf(e.Stack),
				Final: true, Impossible: e.Size > largestRequest,
			})
		}
	}
	return failures
}

// callSites returns a function that names the line of a stack that the report would show first.
func (t *Trace) callSites() func(stack int32) string {
	distances, sites := frameDistances(t.Frames), map[int32]string{}
	return func(stack int32) string {
		if _, known := sites[stack]; !known && stack != 0 && len(t.Stacks[stack]) > 0 {
			f := t.Frames[callPathOf(t.Stacks[stack], distances).frames[0]]
			if sites[stack] = shortName(f.Function); f.Line > 0 {
				sites[stack] += fmt.Sprintf(" (%s:%d)", f.File, f.Line)
			}
		}
		return sites[stack]
	}
}

// sameRequest reports whether an allocation may be a refused request, made again. PyTorch's snapshots round the size of
// a failure to 512 bytes, and its profiles give an allocation's whole block, which may have a small remainder.
func sameRequest(refused, granted int64) bool {
	const rounding, remainderShare = 512, 8
	return refused-granted < rounding && granted-refused <= max(rounding, min(refused/remainderShare, units.MiB))
}

// unlisted returns the live bytes that a profile counts but has no events for. Its own peak shows those that were
// allocated while it ran, by threads that it did not follow.
func (t *Trace) unlisted(s Summary) int64 {
	return min(max(t.Source.UnlistedLive, t.Source.PeakAllocated-s.PeakLive, 0), maxLive)
}
