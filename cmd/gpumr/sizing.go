package main

// The search for the smallest devices. Both replay and report take their figures and their advice from here.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/trace"
)

// marginPercent is added to the size of a pool that has not settled. On real and generated traces, such pools often ran
// out after tens or hundreds of passes with up to 3% more than had lasted the search, and seldom with 5% more.
const marginPercent = 5

// A fit is the smallest device of a resource. The zero fit says that there is no figure.
type fit struct {
	capacity  int
	passes    int // the warm ones that it has lasted
	hasMargin bool

	// These describe a pool in the later half of those passes.
	unsettled         bool          // it took or moved memory
	driverTimePerPass time.Duration // modelled; zero unless it did that as often as once a pass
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
			if s.lowerBound() { // a margin would make it no bound
				o.fit, err = r.smallestDevice(ctx, s.demand.Trace, o.Resource)
			} else {
				o.fit, err = r.safeDevice(ctx, s.demand.Trace, o.Resource, s.summary.Streams)
			}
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
	return r.lastingDevice(ctx, t, resource, least)
}

// safeDevice is smallestDevice with a margin for a pool whose later passes may differ from those that were tried. They
// may if it has not settled, or if there are several streams, among which free blocks drift without any driver call.
func (r *replayer) safeDevice(ctx context.Context, t *trace.Trace, resource lineup.Resource, streams int) (fit, error) {
	found, err := r.smallestDevice(ctx, t, resource)
	if err != nil || !resource.Pooled || !found.unsettled && streams <= 1 {
		return found, err
	}
	found, err = r.lastingDevice(ctx, t, resource, found.capacity+found.capacity/100*marginPercent)
	found.hasMargin = true
	return found, err
}

// lastingDevice returns the first size from least upwards that lasts its warm passes, and how a pool fares in the later
// half of those.
func (r *replayer) lastingDevice(
	ctx context.Context, t *trace.Trace, resource lineup.Resource, least int,
) (fit, error) {
	on, passes := r.target.WithPrices(r.prices), repeatsFor(t, resource)
	opts := trace.ReplayOptions{WarmPasses: passes, Progress: r.showing("repeating on " + resource.Name)}
	capacity, all, err := on.LastingCapacity(ctx, t, resource, least, opts)
	if err != nil {
		return fit{}, err
	}
	found := fit{capacity: capacity, passes: passes}
	if !resource.Pooled || warmGrowthCalls(all) == 0 {
		return found, nil
	}
	opts.WarmPasses /= 2
	early, err := on.Model(capacity).Replay(ctx, t, resource, opts)
	if err != nil {
		return fit{}, err
	}
	lateCalls, latePasses := warmGrowthCalls(all)-warmGrowthCalls(early), passes-opts.WarmPasses
	if found.unsettled = lateCalls > 0; lateCalls >= latePasses {
		found.driverTimePerPass = (all.WarmDriverTime - early.WarmDriverTime) / time.Duration(latePasses)
	}
	return found, nil
}

// warmGrowthCalls counts the driver calls by which a pool took or moved memory in the warm passes.
func warmGrowthCalls(result trace.Result) int {
	return lineup.Calls(result.WarmCalls).To(sim.CallAlloc, sim.CallMap)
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
	found, err := r.safeDevice(ctx, demand.Trace, s.ranked[0].Resource, s.summary.Streams)
	return found.capacity, err
}
