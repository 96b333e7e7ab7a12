package main

// The search for the smallest devices. Both replay and report take their figures and their advice from here.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

// A fit is the smallest device of a resource. The zero fit says that there is no figure.
type fit struct {
	capacity int
	tight    trace.Result // of the passes on that device
}

// A sizing is what the search found out about one trace.
type sizing struct {
	trace    *trace.Trace
	summary  trace.Summary
	failures []trace.Failure
	demand   trace.Demand // zero if the peak is unknown

	// ranked has the resources that the advice chooses among, by rising capacity.
	ranked []outcome
	// grantedCapacity is the best resource's smallest device without the refused requests, if that is worth knowing.
	grantedCapacity int
}

// lowerBound reports whether the recorded run was refused memory that it never got, so that it may have needed more.
func (s *sizing) lowerBound() bool {
	return slices.ContainsFunc(s.failures, func(f trace.Failure) bool { return !f.Retried })
}

// searchable reports whether the trace has a smallest device to search for.
func (s *sizing) searchable() bool {
	return !s.summary.PeakUnknown && s.demand.Peak <= lineup.LargestCapacity
}

// findSmallestDevices fills in the fit of each outcome. A search that fails adds to that outcome's error.
func (r *replayer) findSmallestDevices(ctx context.Context, t *trace.Trace, outcomes []outcome) (*sizing, error) {
	s := &sizing{trace: t, summary: t.Summary(), failures: t.Failures()}
	if s.summary.PeakUnknown {
		return s, nil
	}
	var err error
	if s.demand, err = t.Demand(); err != nil {
		return nil, fmt.Errorf("%s: %w", plain(t.Name), err)
	}
	if !s.searchable() || s.demand.Peak == 0 {
		return s, nil
	}
	for i := range outcomes {
		// After running out of memory, what would have fitted is the very thing to know.
		if o := &outcomes[i]; o.err == nil || errors.Is(o.err, mr.ErrOutOfMemory) {
			o.fit, err = r.smallestDevice(ctx, s.demand.Trace, o.Resource)
			o.err = errors.Join(o.err, err)
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
	if s.ranked = rank(outcomes); len(s.ranked) > 0 && len(s.failures) > 0 && !s.failures[len(s.failures)-1].Final {
		if s.grantedCapacity, err = r.capacityWithoutFailures(ctx, s); err != nil {
			return nil, fmt.Errorf("%s on %s: %w", plain(t.Name), s.ranked[0].Name, err)
		}
	}
	return s, nil
}

// smallestDevice searches with cold passes, and then raises the size until the work can repeat on it, as a program's
// does.
func (r *replayer) smallestDevice(ctx context.Context, t *trace.Trace, resource lineup.Resource) (fit, error) {
	least, err := r.target.MinCapacity(ctx, t, resource, trace.ReplayOptions{
		Progress: r.showing("trying devices for " + resource.Name),
	})
	if err != nil {
		return fit{}, err
	}
	least = max(least-least/200, int(t.Summary().PeakLive)) // the search reads up to that much high
	capacity, tight, err := r.target.WithPrices(r.prices).LastingCapacity(ctx, t, resource, least, trace.ReplayOptions{
		WarmPasses: repeatsFor(t, resource),
		Progress:   r.showing("repeating on " + resource.Name),
	})
	if err != nil {
		return fit{}, err
	}
	return fit{capacity, tight}, nil
}

// repeatsFor returns how many warm passes a size must last. The number follows from the trace and not from the clock,
// so every run gives the same figure.
func repeatsFor(t *trace.Trace, resource lineup.Resource) int {
	const fewest, most, eventBudget = 8, 64, 1_000_000
	if !resource.Pooled { // the simulator's driver never fragments, so later passes are like the first
		return fewest
	}
	return min(max(eventBudget/len(t.Events), fewest), most)
}

// rank sorts the outcomes that have a fit by it. If there are pools it has only those, since the simulator cannot tell
// where a real driver would put the others' blocks.
func rank(outcomes []outcome) []outcome {
	ranked := slices.DeleteFunc(slices.Clone(outcomes), func(o outcome) bool { return o.capacity == 0 })
	if slices.ContainsFunc(ranked, func(o outcome) bool { return o.Pooled }) {
		ranked = slices.DeleteFunc(ranked, func(o outcome) bool { return !o.Pooled })
	}
	slices.SortStableFunc(ranked, func(a, b outcome) int { return a.capacity - b.capacity })
	return ranked
}

// capacityWithoutFailures returns the best resource's smallest device for only what the recorded run was granted, or
// 0 if the refused requests add nothing to the peak. A run that went on may not have needed them: a search for a
// kernel or a batch size asks for too much on purpose.
func (r *replayer) capacityWithoutFailures(ctx context.Context, s *sizing) (int, error) {
	granted := *s.trace
	granted.Events = slices.Clone(granted.Events)
	for _, f := range s.failures {
		granted.Events[f.Event].Size = 0
	}
	demand, err := granted.Demand()
	if err != nil || demand.Peak == s.demand.Peak || demand.Peak == 0 {
		return 0, err
	}
	found, err := r.smallestDevice(ctx, demand.Trace, s.ranked[0].Resource)
	return found.capacity, err
}
