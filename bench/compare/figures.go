package main

import (
	"math"
	"slices"
	"time"
)

// A metric is one figure of a contender on a workload, or 0 if there is none. Lower is better.
type metric func(w *workload, who contender) float64

// pricedJob returns the milliseconds of a cold pass and the warm ones: all their driver calls at the listed prices, and
// the measured time of the warm passes. The cold pass's measured time is mostly the fake driver's, and is left out.
func pricedJob(w *workload, who contender) float64 {
	job := w.job(who)
	calls := job.ColdCalls.ModelledTime() + job.WarmCalls.ModelledTime()
	return (float64(calls) + float64(job.WarmPasses*w.ops)*nsPerOp(w, who)) / float64(time.Millisecond)
}

func coldAllocations(w *workload, who contender) float64 {
	return float64(w.job(who).ColdCalls.Allocations())
}

func nsPerOp(w *workload, who contender) float64 {
	var times []float64
	for _, s := range w.samples[who.name] {
		times = append(times, s.NsPerOp)
	}
	if len(times) == 0 {
		return 0
	}
	slices.Sort(times)
	return times[(len(times)-1)/2]
}

func reserved(w *workload, who contender) float64 {
	if who.whole {
		return 0
	}
	return w.overLive(w.first(who).PeakReserved)
}

func reservedInJob(w *workload, who contender) float64 {
	if who.whole {
		return 0
	}
	return w.overLive(w.job(who).WarmPeakReserved)
}

func smallestDevice(w *workload, who contender) float64 {
	return w.overLive(int64(w.first(who).MinCapacity))
}

func (w *workload) overLive(bytes int64) float64 {
	if w.peakLive <= leastPeak {
		return 0
	}
	return float64(bytes) / float64(w.peakLive)
}

// job returns the run of the priced job, which a synthetic workload lacks.
func (w *workload) job(who contender) sample {
	if w.set == synthetic {
		return sample{}
	}
	return w.first(who)
}

func (w *workload) first(who contender) sample {
	if samples := w.samples[who.name]; len(samples) > 0 {
		return samples[0]
	}
	return sample{}
}

// named returns the contender with a name. If it did not run, it has no figures.
func (c *comparison) named(name string) contender {
	for _, who := range c.contenders {
		if who.name == name {
			return who
		}
	}
	return contender{}
}

func (c *comparison) ran(names ...string) bool {
	return !slices.ContainsFunc(names, func(name string) bool { return c.named(name).name == "" })
}

// A figure sums up a contender in one number, or 0 if there is none. Lower is better.
type figure func(who contender) float64

func (m metric) on(w *workload) figure { return func(who contender) float64 { return m(w, who) } }

// mean returns the geometric mean over a set. A contender that lacks one of the workloads has none.
func (c *comparison) mean(m metric, s set) figure {
	workloads := c.in(s)
	return func(who contender) float64 {
		if len(workloads) == 0 {
			return 0
		}
		sum := 0.0
		for _, w := range workloads {
			sum += math.Log(m(w, who))
		}
		return math.Exp(sum / float64(len(workloads)))
	}
}

// worst returns the highest figure over a set. A contender that lacks one of the workloads has none.
func (c *comparison) worst(m metric, s set) figure {
	return func(who contender) (highest float64) {
		for _, w := range c.in(s) {
			if m(w, who) == 0 {
				return 0
			}
			highest = max(highest, m(w, who))
		}
		return highest
	}
}
