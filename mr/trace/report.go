package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr/trace/internal/report"
)

// ReportOptions configure [Trace.WriteReport]. The zero value reports on the trace alone.
type ReportOptions struct {
	// Comparisons are the resources to compare on this workload.
	Comparisons []Comparison
	// ReplayedOn names the device that they ran on.
	ReplayedOn string
	// Advice has whole sentences that the page shows word for word. The page draws no conclusion of its own from
	// the Comparisons.
	Advice []string
}

// A Comparison is how one resource fared on a trace.
type Comparison struct {
	Name  string
	About string // a few words on what it is
	// Result is what [Replay] gave. With [ReplayOptions.Timeline], the report also maps the resource's blocks.
	Result Result
	// MinCapacity is what [Trace.MinCapacity] gave, or 0 if it is not known.
	MinCapacity int
	// Err, if set, is shown in place of the Result.
	Err error
}

// WriteReport writes one HTML page that needs no network: the requests that failed, live and reserved bytes over time,
// who holds the memory at any moment and what grew, a map of the blocks, and the comparisons. docs/report.md explains
// how to read it.
func (t *Trace) WriteReport(ctx context.Context, w io.Writer, opts ReportOptions) error {
	if w == nil {
		return errors.New("the writer is nil")
	}
	data, err := t.reportData(ctx, opts)
	if err != nil {
		return err
	}
	return report.Write(w, data)
}

func (t *Trace) reportData(ctx context.Context, opts ReportOptions) (*report.Data, error) {
	if err := t.validate(); err != nil {
		return nil, err
	}
	summary, distances := t.Summary(), frameDistances(t.Frames)
	data := &report.Data{
		Name: cmp.Or(t.Name, "trace"), About: t.about(), Notes: t.notes(), ReplayedOn: opts.ReplayedOn,
		Advice: opts.Advice, PeakUnknown: summary.PeakUnknown,
		Preexisting: summary.PreexistingBlocks, Peak: summary.PeakLive, PeakEvent: summary.PeakEvent,
		Streams: []string{"host order"}, Labels: t.Labels, Frames: reportFrames(t.Frames, distances),
		Stacks: t.Stacks,
	}
	for _, handle := range t.Streams {
		data.Streams = append(data.Streams, fmt.Sprintf("stream %#x", handle))
	}
	liveRanges := t.liveRanges()
	t.listEvents(data, liveRanges)
	t.listHolders(data, liveRanges, distances)

	recorded, err := t.recordedAllocator(liveRanges, summary)
	if err != nil {
		return nil, err
	}
	data.Allocators = append(data.Allocators, recorded)
	for _, c := range opts.Comparisons {
		replayed, err := t.replayedAllocator(liveRanges, c)
		if err = cmp.Or(ctx.Err(), err); err != nil {
			return nil, err
		}
		data.Allocators = append(data.Allocators, replayed)
	}
	return data, ctx.Err()
}

func (t *Trace) about() (facts []string) {
	if source, known := map[Format]string{
		RMMLog: "RMM log", PyTorchSnapshot: "PyTorch snapshot", PyTorchProfile: "PyTorch profiler trace",
		Minimalloc: "minimalloc problem",
	}[t.Format]; known {
		facts = append(facts, source)
	}
	if len(t.Devices) > 0 {
		facts = append(facts, fmt.Sprintf("device %d", t.Device))
	}
	return facts
}

func (t *Trace) notes() []string {
	notes := slices.Clone(t.Warnings)
	if unlisted := t.Source.UnlistedLive; unlisted > 0 {
		notes = append(notes, fmt.Sprintf("A further %s was live throughout, such as weights. The file lists no "+
			"blocks for it, so it is left out of the live figures and of what the replays reserve.",
			units.Format(int(unlisted))))
	}
	return notes
}

// A liveRange has the indices of the events that allocate and free a block. If the block is never freed, the range ends
// after the last event.
type liveRange struct{ start, end int }

// liveRanges returns the range of every block, in the order of their allocations.
func (t *Trace) liveRanges() (liveRanges []liveRange) {
	held := make([]int, t.Slots)
	for i := range t.Events {
		switch e := &t.Events[i]; e.Action {
		case Allocate:
			held[e.Slot], liveRanges = len(liveRanges), append(liveRanges, liveRange{i, len(t.Events)})
		case Free:
			liveRanges[held[e.Slot]].end = i
		}
	}
	return liveRanges
}

func (t *Trace) listEvents(data *report.Data, liveRanges []liveRange) {
	for i := range t.Events {
		data.Times.Append(int64(t.Events[i].Time))
	}
	for _, failure := range t.Failures() {
		e, failures := &t.Events[failure.Event], &data.Failures
		failures.Event.Append(int64(failure.Event))
		failures.Stream.Append(int64(e.Stream - NilStream))
		failures.Label.Append(int64(e.Label))
		failures.Stack.Append(int64(e.Stack))
		data.FailedBytes = append(data.FailedBytes, report.FailedBytes{Size: failure.Size, Live: failure.Live})
	}
	for _, l := range liveRanges {
		e, blocks := &t.Events[l.start], &data.Blocks
		blocks.Start.Append(int64(l.start))
		blocks.End.Append(int64(l.end))
		blocks.Size.Append(e.Size)
		blocks.Stream.Append(int64(e.Stream - NilStream))
		blocks.Label.Append(int64(e.Label))
		blocks.Stack.Append(int64(e.Stack))
	}
}

func (t *Trace) recordedAllocator(liveRanges []liveRange, summary Summary) (report.Allocator, error) {
	addrs, own, err := t.addresses()
	if err != nil {
		return report.Allocator{}, err
	}
	var ranges []segmentChange
	if own {
		ranges = t.reservedRanges()
	}
	placed := t.blockMap(liveRanges, addrs, ranges)
	placed.MadeUp = !own
	if summary.PeakReserved < summary.PeakLive+t.Source.UnlistedLive {
		summary.PeakReserved = 0 // it does not cover all of the program's memory
	}
	return report.Allocator{
		Name: "recorded", About: "the traced program's own, with all that it did before",
		PeakReserved: summary.PeakReserved, Reserved: t.reportLevels(t.Reserved, t.Source.UnlistedLive),
		Map: placed, Unlisted: t.Source.UnlistedLive,
	}, nil
}

func (t *Trace) replayedAllocator(liveRanges []liveRange, c Comparison) (report.Allocator, error) {
	replayed, result := report.Allocator{Name: c.Name, About: c.About, MinCapacity: c.MinCapacity}, c.Result
	if c.Err != nil {
		replayed.Error, result = c.Err.Error(), Result{}
	}
	replayed.PeakReserved, replayed.Reserved = result.PeakReserved, t.reportLevels(result.Reserved, 0)
	replayed.NsPerOp, replayed.CallsPerOp = result.NsPerOp, result.DriverCallsPerOp
	switch len(result.Addrs) {
	case 0:
	case len(t.Events):
		replayed.Map = t.blockMap(liveRanges, result.Addrs, nil)
	default:
		return replayed, fmt.Errorf("the result of %q is of another trace: it has %d addresses for %d events",
			c.Name, len(result.Addrs), len(t.Events))
	}
	return replayed, nil
}
