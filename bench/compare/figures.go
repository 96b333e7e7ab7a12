package main

import (
	"fmt"
	"math"
	"slices"
)

// A metric is one figure of a contender on a workload, or 0 if there is none. Lower is better.
type metric func(w *workload, who contender) float64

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

func smallestDevice(w *workload, who contender) float64 {
	return w.overLive(int64(w.first(who).MinCapacity))
}

func (w *workload) overLive(bytes int64) float64 {
	if w.peakLive <= leastPeak {
		return 0
	}
	return float64(bytes) / float64(w.peakLive)
}

func (w *workload) first(who contender) sample {
	if samples := w.samples[who.name]; len(samples) > 0 {
		return samples[0]
	}
	return sample{}
}

func (c *comparison) realWorkloads() []*workload {
	return slices.DeleteFunc(slices.Clone(c.workloads), func(w *workload) bool { return !w.real })
}

func (c *comparison) named(name string) contender {
	return c.contenders[slices.IndexFunc(c.contenders, func(who contender) bool { return who.name == name })]
}

// mean returns the geometric mean over the real traces.
func (c *comparison) mean(m metric, who contender) float64 {
	workloads, sum := c.realWorkloads(), 0.0
	for _, w := range workloads {
		sum += math.Log(m(w, who))
	}
	return math.Exp(sum / float64(len(workloads)))
}

// worst returns the highest figure over the real traces.
func (c *comparison) worst(m metric, who contender) (highest float64) {
	for _, w := range c.realWorkloads() {
		highest = max(highest, m(w, who))
	}
	return highest
}

// bestPeer returns the peer with the lowest figure, among those named or else all.
func (c *comparison) bestPeer(figure func(contender) float64, among ...string) (best contender, lowest float64) {
	lowest = math.Inf(1)
	for _, who := range c.contenders {
		if f := figure(who); !who.ours && f > 0 && f < lowest && (among == nil || slices.Contains(among, who.name)) {
			best, lowest = who, f
		}
	}
	return best, lowest
}

// A target is something that the library sets out to do, and how it did.
type target struct {
	resource, goal, measured string
	met                      bool
}

func (c *comparison) targets() (all []target) {
	meanTime := func(who contender) float64 { return c.mean(nsPerOp, who) }
	faster := func(name string, times float64, than contender, role string) {
		ratio := meanTime(than) / meanTime(c.named(name))
		all = append(all, target{name, fmt.Sprintf("at least %g times as fast as %s`%s`", times, role, than.name),
			fmt.Sprintf("%.2f times", ratio), ratio >= times})
	}
	atMost := func(name, goal string, figure, limit float64) {
		all = append(all, target{name, fmt.Sprintf(goal, limit), fmt.Sprintf("%.3f", figure), figure <= limit})
	}
	tight := func(name string) {
		atMost(name, "reserves at most %.2f of the live peak", c.mean(reserved, c.named(name)), 1.05)
		atMost(name, "fits a device of %.2f on every trace", c.worst(smallestDevice, c.named(name)), 1.02)
	}
	fastest, _ := c.bestPeer(meanTime)
	torch := c.named("torch")

	faster("pool", 1.5, c.named("rmm-pool"), "")
	faster("pool", 4, torch, "")
	faster("pool", 2, fastest, "the fastest peer, ")
	atMost("pool", "reserves no more than `torch`, %.3f", c.mean(reserved, c.named("pool")), c.mean(reserved, torch))
	faster("paged", 1.6, fastest, "the fastest peer, ")
	tight("paged")
	faster("caching", 5, torch, "")
	tight("caching")
	for _, w := range c.workloads {
		if !w.real && w.name != "pair" {
			all = append(all, c.syntheticTargets(w)...)
		}
	}
	return all
}

func (c *comparison) syntheticTargets(w *workload) (all []target) {
	_, peerTime := c.bestPeer(func(who contender) float64 { return nsPerOp(w, who) }, "rmm-pool", "rmm-arena", "torch")
	for _, name := range []string{"pool", "paged"} {
		ratio := peerTime / nsPerOp(w, c.named(name))
		all = append(all, target{name, fmt.Sprintf("on %s, faster than `rmm-pool`, `rmm-arena` and `torch`", w.name),
			fmt.Sprintf("%.2f times", ratio), ratio > 1})
	}
	if w.name == "streams-4" {
		_, least := c.bestPeer(func(who contender) float64 { return smallestDevice(w, who) })
		own := smallestDevice(w, c.named("paged"))
		goal := fmt.Sprintf("on %s, fits a smaller device than any peer, %.3f", w.name, least)
		all = append(all, target{"paged", goal, fmt.Sprintf("%.3f", own), own < least})
	}
	return all
}
