package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/gpumr/gpumr/internal/stopwatch"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
)

// ReplayOptions configure [Replay]. The zero value runs the cold pass alone.
type ReplayOptions struct {
	// Warm passes follow the cold one until there have been WarmPasses of them, and WarmTime has gone by.
	WarmPasses int
	WarmTime   time.Duration
	// Timeline asks for [Result.Reserved] and [Result.Addrs].
	Timeline bool
	// DriverCalls, if set, returns the number of driver calls so far, as the simulator's Calls does.
	DriverCalls func() int
	// CallsByName, if set, yields the number of each driver call so far, as the simulator's CallsByName does. It gives
	// [Result.ColdCalls] and [Result.WarmCalls], and takes the place of DriverCalls.
	CallsByName iter.Seq2[string, int]
	// DriverTime, if set, returns the time spent in the driver so far, such as the sum of the prices of a simulator's
	// calls. It gives [Result.ColdDriverTime] and [Result.WarmDriverTime].
	DriverTime func() time.Duration
	// Progress, if set, is called often, off the clock, with the part of a pass that is done. The cold pass is 0.
	Progress func(pass int, done float64)
}

// A Result is what [Replay] measured. An operation is one allocation or one free. Times and driver calls cover only
// the trace's operations: not the making and ordering of its streams, nor the frees of what a pass leaves live.
type Result struct {
	// PeakReserved is the most that the resource had reserved by the end of the cold pass, if it keeps statistics.
	PeakReserved int64
	// Reserved samples the reserved bytes during the cold pass, about two thousand times.
	Reserved []Level
	// Addrs has the address that each of the trace's events had in the cold pass, or 0 if it was not replayed.
	Addrs []uint64

	ColdTime       time.Duration  // of the whole cold pass
	ColdCalls      map[string]int // its driver calls, by name
	ColdDriverTime time.Duration  // what those took, by [ReplayOptions.DriverTime]

	WarmPasses       int
	WarmPeakReserved int64          // PeakReserved, by the end of the last warm pass
	WarmCalls        map[string]int // the driver calls of all warm passes together, by name
	WarmDriverTime   time.Duration  // what those took, by [ReplayOptions.DriverTime]
	NsPerOp          float64        // in the median warm pass
	DriverCallsPerOp float64        // over all warm passes
	MapCallsPerPass  float64        // likewise; see [mr.Stats]
	MovedPerPass     float64        // likewise, in bytes
}

// Replay makes a trace's allocations and frees on r, in order and from one goroutine: first in a cold pass, and then
// in the timed warm passes that opts asks for. What a pass leaves live is freed off the clock, also after an error.
//
// Each stream of the trace gets a new stream on r's device; with no device, all is in host order. A free on another
// stream than its allocation is first ordered after that one, off the clock too. Allocations that failed in the trace
// are left out; [Trace.Demand] has them. An error names the event's place in the source.
func Replay[P mr.Pointer](ctx context.Context, t *Trace, r mr.MemoryResource[P], opts ReplayOptions) (Result, error) {
	if err := t.validate(); err != nil {
		return Result{}, err
	}
	if r == nil {
		return Result{}, errors.New("the resource is nil")
	}
	stepOps := maxStepOps
	if opts.Timeline {
		stepOps = min(stepOps, len(t.Events)/timelineSamples+1)
	}
	p := &player[P]{
		trace: t, script: newScript(t, stepOps), resource: r, opts: opts,
		slots: make([]P, t.Slots), streams: make([]*mr.Stream, len(t.Streams)+1),
	}
	err := p.openStreams()
	if err == nil {
		err = p.measure(ctx)
	}
	for _, s := range p.streams {
		err = errors.Join(err, s.Close())
	}
	return p.result, err
}

const (
	maxStepOps      = 4096 // enough to hide the cost of reading the clock, few enough to stop promptly
	timelineSamples = 2048 // about a screen's width; a pool walks its free blocks for each
)

type player[P mr.Pointer] struct {
	script
	trace    *Trace
	resource mr.MemoryResource[P]
	opts     ReplayOptions
	slots    []P
	streams  []*mr.Stream // by op.stream; the first is nil
	result   Result
}

func (p *player[P]) openStreams() (err error) {
	dev := mr.DeviceOf(p.resource)
	for i := 1; i < len(p.streams) && dev != nil && err == nil; i++ {
		p.streams[i], err = dev.NewStream()
	}
	return err
}

func (p *player[P]) measure(ctx context.Context) error {
	if p.opts.Timeline {
		p.result.Addrs = make([]uint64, len(p.trace.Events))
	}
	coldCalls, warmCalls := newCallCounter(p.opts), newCallCounter(p.opts)
	coldTime, err := p.pass(ctx, 0, coldCalls)
	if err != nil {
		return err
	}
	p.result.ColdTime, p.result.ColdCalls, p.result.ColdDriverTime = coldTime, coldCalls.byName, coldCalls.spent
	cold, _ := mr.StatsOf(p.resource)
	p.result.PeakReserved = int64(cold.Reserved.Peak)

	var times []time.Duration
	start := time.Now()
	for len(p.ops) > 0 && (len(times) < p.opts.WarmPasses || time.Since(start) < p.opts.WarmTime) {
		spent, err := p.pass(ctx, len(times)+1, warmCalls)
		if err != nil {
			return fmt.Errorf("in warm pass %d, %w", len(times)+1, err)
		}
		times = append(times, spent)
	}
	if len(times) == 0 {
		return nil
	}
	slices.Sort(times)
	warm, _ := mr.StatsOf(p.resource)
	passes, ops := float64(len(times)), float64(len(p.ops))
	p.result.WarmPasses = len(times)
	p.result.WarmPeakReserved, p.result.WarmCalls = int64(warm.Reserved.Peak), warmCalls.byName
	p.result.WarmDriverTime = warmCalls.spent
	p.result.NsPerOp = float64(times[(len(times)-1)/2]) / ops
	p.result.DriverCallsPerOp = float64(warmCalls.total) / passes / ops
	p.result.MapCallsPerPass = float64(warm.MapCalls-cold.MapCalls) / passes
	p.result.MovedPerPass = float64(warm.Moved-cold.Moved) / passes
	return nil
}

// pass plays the script once, and frees what is left. It returns the time that the script's operations took.
func (p *player[P]) pass(ctx context.Context, number int, calls *callCounter) (spent time.Duration, err error) {
	done, timeline := 0, number == 0 && p.opts.Timeline
	for _, step := range p.steps {
		if err = cmp.Or(ctx.Err(), p.order(ctx, step)); err != nil {
			break
		}
		ops, n := p.ops[done:step.end], 0
		calls.start()
		watch := stopwatch.Start()
		if timeline {
			n, err = p.playAndNoteAddrs(ctx, ops)
		} else {
			n, err = p.play(ctx, ops)
		}
		spent += watch.Elapsed()
		calls.stop()
		if done += n; err != nil {
			break
		}
		if timeline {
			p.sampleReserved(int(ops[0].event))
		}
		if p.opts.Progress != nil {
			p.opts.Progress(number, float64(done)/float64(len(p.ops)))
		}
	}
	if err != nil {
		return spent, errors.Join(err, p.free(ctx, p.freesAfter(done)))
	}
	return spent, p.free(ctx, p.leftovers)
}

// order puts the stream of a step's first free behind the stream that allocated the block.
func (p *player[P]) order(ctx context.Context, s step) error {
	waiter, awaited := p.streams[s.waiter], p.streams[s.awaited]
	if waiter == nil && awaited != nil {
		return awaited.Synchronize(ctx)
	}
	return waiter.WaitStream(awaited)
}

func (p *player[P]) playAndNoteAddrs(ctx context.Context, ops []op) (int, error) {
	for i, o := range ops {
		if _, err := p.play(ctx, ops[i:i+1]); err != nil {
			return i, err
		}
		p.result.Addrs[o.event] = uint64(p.slots[o.slot])
	}
	return len(ops), nil
}

// sampleReserved notes the reserved bytes after a step. The sample is dated from the step's first event, so that it is
// never below a pool's live bytes.
func (p *player[P]) sampleReserved(first int) {
	stats, _ := mr.StatsOf(p.resource)
	level := Level{Event: first, Time: p.trace.Events[first].Time, Bytes: int64(stats.Reserved.Current)}
	if levels := p.result.Reserved; len(levels) == 0 || levels[len(levels)-1].Bytes != level.Bytes {
		p.result.Reserved = append(levels, level)
	}
}

// play is the timed loop. It returns how many of the operations succeeded.
func (p *player[P]) play(ctx context.Context, ops []op) (int, error) {
	r, slots, streams := p.resource, p.slots, p.streams
	for i := range ops {
		o := &ops[i]
		var err error
		if o.free {
			err = r.Deallocate(slots[o.slot], o.layout(), streams[o.stream])
		} else {
			slots[o.slot], err = r.Allocate(o.layout(), streams[o.stream])
		}
		if err != nil {
			if err = p.retry(ctx, o, err); err != nil {
				return i, err
			}
		}
	}
	return len(ops), nil
}

// retry waits for queued work if that would help, as a program would. Otherwise it says what failed, and where.
func (p *player[P]) retry(ctx context.Context, o *op, err error) error {
	if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); ok && refusal.Wait != nil && !o.free {
		if p.slots[o.slot], err = mr.AllocateContext(ctx, p.resource, o.layout(), p.streams[o.stream]); err == nil {
			return nil
		}
	}
	verb := "allocating"
	if o.free {
		verb = "freeing"
	}
	return fmt.Errorf("%s: %s %s: %w", p.trace.place(int(o.event)), verb, units.Format(o.size), err)
}

// free plays frees to the end, whichever of them fail, and returns the first error.
func (p *player[P]) free(ctx context.Context, frees []op) (first error) {
	for len(frees) > 0 {
		n, err := p.play(ctx, frees)
		first, frees = cmp.Or(first, err), frees[min(n+1, len(frees)):]
	}
	return first
}
