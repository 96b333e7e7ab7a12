package lineup

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/bytesize"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

// LargestCapacity is where a search for a device gives up. On much larger ones the simulator runs out of addresses.
const LargestCapacity = 4 * units.TiB

// errTooLarge ends a search, so it must not match [mr.ErrOutOfMemory].
var errTooLarge = fmt.Errorf("it fits no device of up to %s", units.Format(LargestCapacity))

// tryCapacity replays on a model of so many bytes, or of the largest capacity if that is less.
func (on Target) tryCapacity(
	ctx context.Context, t *trace.Trace, r Resource, capacity int, opts trace.ReplayOptions,
) (trace.Result, error) {
	result, err := on.Model(min(capacity, LargestCapacity)).Replay(ctx, t, r, opts)
	if capacity >= LargestCapacity && errors.Is(err, mr.ErrOutOfMemory) {
		err = errTooLarge
	}
	return result, err
}

// MinCapacity returns the smallest device on which r completes the passes that opts asks for. The search always runs
// on a [Target.Model]: it needs devices of many sizes, and would starve whoever shares a real one.
func (on Target) MinCapacity(ctx context.Context, t *trace.Trace, r Resource, opts trace.ReplayOptions) (int, error) {
	return t.MinCapacity(func(capacity int) error {
		_, err := on.tryCapacity(ctx, t, r, capacity, opts)
		return err
	})
}

// LastingCapacity returns the smallest capacity that it finds, from least upwards, at which r completes the passes that
// opts asks for, and the result of those passes. Warm passes start from what the one before left, so they can need more
// than a cold one. [units.Format] shows the capacity exactly, since fitting is not monotonic, and the user must read
// what was tried.
func (on Target) LastingCapacity(
	ctx context.Context, t *trace.Trace, r Resource, least int, opts trace.ReplayOptions,
) (int, trace.Result, error) {
	// Few capacities need more than a step or two, so the steps start small. Once one fits, the search bisects.
	var fitting int
	var result trace.Result
	for next, rise := shownExactly(least), least/200; fitting == 0 || next < fitting; {
		tried, err := on.tryCapacity(ctx, t, r, next, opts)
		switch {
		case err == nil:
			fitting, result = next, tried
		case errors.Is(err, mr.ErrOutOfMemory):
			least = next + 1
		default:
			return 0, trace.Result{}, err
		}
		if fitting == 0 {
			next, rise = shownExactly(least+rise/2), 2*rise+1
		} else if next = shownExactly(least + (fitting-least)/2); next == fitting {
			next = shownExactly(least)
		}
	}
	return fitting, result, nil
}

// shownExactly rounds a capacity of up to [LargestCapacity] up to one that [units.Format] shows exactly.
func shownExactly(least int) int {
	for capacity := least; capacity < LargestCapacity; capacity += capacity/2000 + 1 {
		if shown, err := bytesize.Parse(units.Format(capacity)); err == nil && shown >= least {
			return shown
		}
	}
	return LargestCapacity
}
