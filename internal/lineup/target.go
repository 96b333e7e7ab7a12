package lineup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gpumr/gpumr/internal/stopwatch"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/trace"
)

// DefaultCapacity is the simulator's size unless a [Target] names another.
const DefaultCapacity = 80 * units.GiB

// A Target is where traces are replayed. The zero Target gives each replay a new simulator of the default capacity.
type Target struct {
	// Capacity is the size of the simulator or, on a real device, the resource's cap.
	Capacity int

	prices   *PriceList // nil for the published ones
	real     *mr.Device
	model    sim.Config      // a simulator with the real device's abilities
	excluded map[string]bool // the resources that it lacks, or that are opt-in there
}

// Open returns the target for a device spec, such as "gpu,sim". The caller closes it.
func Open(spec string, capacity int) (Target, error) {
	dev, err := mr.Open(spec)
	if err != nil {
		return Target{}, err
	}
	if _, simulated := dev.Backend().(*sim.GPU); simulated {
		return Target{Capacity: capacity}, dev.Close()
	}
	info := dev.Info()
	on := Target{Capacity: capacity, real: dev, model: sim.Config{
		FreeWaits: info.FreeWaits, NoPageAlias: !info.PagesAlias, OptIn: info.Paging == driver.OptIn,
		NoPaging: info.Paging == driver.Unsupported, NoAsyncPools: info.AsyncPools == driver.Unsupported,
	}}
	// Every platform but Linux overcommits. A Mac is integrated and does not, so it keeps no margin and asks for no free
	// bytes, and neither must its model.
	if info.Overcommits && info.Integrated {
		on.model.Platform = sim.Integrated
	} else if info.Overcommits {
		on.model.Platform = sim.Windows
	}
	on.excluded = map[string]bool{
		"paged": on.model.NoPaging || on.model.OptIn,
		"async": on.model.NoAsyncPools || info.AsyncPools == driver.OptIn,
	}
	if pager, ok := dev.Driver().(driver.Pager); ok && !on.model.NoPaging {
		on.model.Granularity, err = pager.Granularity()
	}
	if capacity > info.Memory {
		err = fmt.Errorf("%v has only %s, not %s; the simulator can be of any size",
			dev, units.Format(info.Memory), units.Format(capacity))
	}
	if err != nil {
		return Target{}, errors.Join(err, dev.Close())
	}
	return on, nil
}

// Close closes the real device, if there is one.
func (on Target) Close() error {
	if on.Simulated() {
		return nil
	}
	return on.real.Close()
}

// Simulated reports whether the target is the simulator, which alone counts driver calls.
func (on Target) Simulated() bool { return on.real == nil }

// Resources returns those of [All] that are safe to use on the target unasked.
func (on Target) Resources() []Resource {
	return slices.DeleteFunc(slices.Clone(All), func(r Resource) bool { return on.excluded[r.Name] })
}

// String describes the device and its size.
func (on Target) String() string {
	if on.Simulated() {
		return fmt.Sprintf("sim (a simulated GPU, %s)", units.Format(cmp.Or(on.Capacity, DefaultCapacity)))
	}
	info, capped := on.real.Info(), ""
	if on.Capacity > 0 {
		capped = ", capped at " + units.Format(on.Capacity)
	}
	return fmt.Sprintf("%v (%s, %s%s)", on.real, info.Name, units.Format(info.Memory), capped)
}

// Model returns a simulator of so many bytes with the target's abilities.
func (on Target) Model(capacity int) Target {
	return Target{Capacity: capacity, prices: on.prices, model: on.model}
}

// WithPrices returns a target whose simulators charge the prices of a list, or the published ones if that is nil.
// A list is consulted in every driver call, which slows the simulator, so measure times without one.
func (on Target) WithPrices(list *PriceList) Target {
	on.prices = list
	return on
}

// Replay replays a trace on a new instance of r. If the device cannot have one, the error matches [mr.ErrUnsupported].
// The cold pass's time and driver calls include those of making the instance, since a resource may take memory then.
// On the simulator, the times in the driver are modelled from prices.
func (on Target) Replay(
	ctx context.Context, t *trace.Trace, r Resource, opts trace.ReplayOptions,
) (trace.Result, error) {
	if on.Simulated() {
		return on.replayOnModel(ctx, t, r, opts, cmp.Or(on.Capacity, DefaultCapacity), 0)
	}
	return replayOn(ctx, t, r, opts, on.real, on.Capacity)
}

// ModelColdPass replays a cold pass on a simulator with the size and the abilities of the target, for the driver calls
// and their modelled time. A real device does not count its calls.
func (on Target) ModelColdPass(
	ctx context.Context, t *trace.Trace, r Resource, progress func(pass int, done float64),
) (trace.Result, error) {
	opts := trace.ReplayOptions{Progress: progress}
	if on.Simulated() {
		return on.Replay(ctx, t, r, opts)
	}
	return on.replayOnModel(ctx, t, r, opts, on.real.Info().Memory, on.Capacity)
}

func (on Target) replayOnModel(
	ctx context.Context, t *trace.Trace, r Resource, opts trace.ReplayOptions, capacity, maxSize int,
) (trace.Result, error) {
	on.model.Capacity = capacity
	gpu := sim.New(on.model)
	var backend driver.Driver = gpu
	if on.prices != nil {
		priced := newPricedGPU(gpu, on.prices)
		backend, opts.DriverTime = priced, priced.spent
	}
	dev, err := mr.OpenDriver(backend, 0)
	if err != nil {
		return trace.Result{}, err
	}
	opts.CallsByName = gpu.CallsByName()
	result, err := replayOn(ctx, t, r, opts, dev, maxSize)
	if on.prices == nil {
		result.ColdDriverTime = Calls(result.ColdCalls).ModelledTime()
		result.WarmDriverTime = Calls(result.WarmCalls).ModelledTime()
	}
	return result, errors.Join(err, dev.Close(), gpu.Err())
}

func replayOn(
	ctx context.Context, t *trace.Trace, r Resource, opts trace.ReplayOptions, dev *mr.Device, maxSize int,
) (trace.Result, error) {
	callsBefore, driverTimeBefore := driverSoFar(opts)
	watch := stopwatch.Start()
	memory, closer, err := r.Open(dev, maxSize)
	if err != nil {
		return trace.Result{}, err
	}
	openTime := watch.Elapsed()
	callsAfter, driverTimeAfter := driverSoFar(opts)
	result, err := trace.Replay(ctx, t, memory, opts)
	if err == nil {
		result.ColdTime += openTime
		result.ColdDriverTime += driverTimeAfter - driverTimeBefore
		for name, n := range callsAfter {
			if n > callsBefore[name] {
				result.ColdCalls[name] += n - callsBefore[name]
			}
		}
	}
	return result, errors.Join(err, closer.Close())
}

// driverSoFar returns the driver's calls and their time, where opts keeps count of them.
func driverSoFar(opts trace.ReplayOptions) (calls map[string]int, spent time.Duration) {
	if opts.CallsByName != nil {
		calls = maps.Collect(opts.CallsByName)
	}
	if opts.DriverTime != nil {
		spent = opts.DriverTime()
	}
	return calls, spent
}
