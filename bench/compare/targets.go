package main

import (
	"fmt"
	"slices"
)

// A target is something that the library sets out to do, and how it did.
type target struct {
	resource, goal, measured string
	met                      bool
}

// A scorecard collects targets. It leaves out those that a partial run has not measured.
type scorecard struct {
	*comparison
	all []target
}

// targetsTable is for the command's output. The manual gives figures, and no verdicts.
func (c *comparison) targetsTable() string {
	var t table
	t.WriteString("### Targets\n\n")
	t.start(3, "Resource", "Target", "Outcome", "Measured")
	for _, target := range c.targets() {
		outcome := "**missed**"
		if target.met {
			outcome = "met"
		}
		t.row("`"+target.resource+"`", target.goal, outcome, target.measured)
	}
	return t.String()
}

func (c *comparison) targets() []target {
	card := scorecard{comparison: c}
	if len(c.in(oneStream)) > 0 {
		job := c.mean(pricedJob, oneStream)
		card.halfTheCost("a priced job of at most half the cheapest peer's", job, c.bestPeer(job, anyPeer))
		card.atMost("caching", "at most %.0f driver allocations in a cold pass", "%.1f",
			c.mean(coldAllocations, oneStream), 90)
		card.tight("caching")
	}
	if len(c.in(manyStreams)) > 0 {
		job := c.mean(pricedJob, manyStreams)
		rival := c.bestPeer(job, func(who contender) bool { return !who.ignoresStreams })
		card.halfTheCost("on several streams, half that of the cheapest peer that knows them", job, rival)
		card.atMost("caching", "reserves at most %.2f on several streams", "%.3f", c.mean(reserved, manyStreams), 1.2)
	}
	if len(c.in(oneStream)) > 0 {
		card.warmTargets()
	}
	for _, w := range c.in(synthetic) {
		if w.name != "pair" {
			card.syntheticTargets(w)
		}
	}
	return card.all
}

func (card *scorecard) warmTargets() {
	time, memory := card.mean(nsPerOp, oneStream), card.mean(reserved, oneStream)
	fastest, torch := card.bestPeer(time, anyPeer), card.named("torch")
	faster := func(name string, times float64, than contender, role string) {
		if time(than) > 0 {
			ratio := time(than) / time(card.named(name))
			goal := fmt.Sprintf("warm, at least %g times as fast as %s`%s`", times, role, than.name)
			card.add(time, target{name, goal, fmt.Sprintf("%.2f times", ratio), ratio >= times})
		}
	}
	faster("caching", 5, torch, "")
	faster("paged", 1.6, fastest, "the fastest peer, ")
	card.tight("paged")
	faster("pool", 1.5, card.named("rmm-pool"), "")
	faster("pool", 4, torch, "")
	faster("pool", 2, fastest, "the fastest peer, ")
	card.atMost("pool", "reserves no more than `torch`, %.3f", "%.3f", memory, memory(torch))
}

func (card *scorecard) syntheticTargets(w *workload) {
	time, device := metric(nsPerOp).on(w), metric(smallestDevice).on(w)
	rivals := []string{"rmm-pool", "rmm-arena", "torch"}
	if card.ran(rivals...) {
		fastest := card.bestPeer(time, func(who contender) bool { return slices.Contains(rivals, who.name) })
		goal := fmt.Sprintf("on %s, faster than `rmm-pool`, `rmm-arena` and `torch`", w.name)
		for _, name := range []string{"pool", "paged"} {
			ratio := time(fastest) / time(card.named(name))
			card.add(time, target{name, goal, fmt.Sprintf("%.2f times", ratio), ratio > 1})
		}
	}
	if least := device(card.bestPeer(device, anyPeer)); w.name == "streams-4" && least > 0 {
		own := device(card.named("paged"))
		goal := fmt.Sprintf("on %s, fits a smaller device than any peer, %.3f", w.name, least)
		card.add(device, target{"paged", goal, fmt.Sprintf("%.3f", own), own < least})
	}
}

func (card *scorecard) halfTheCost(goal string, job figure, rival contender) {
	if own := job(card.named("caching")); job(rival) > 0 {
		card.add(job, target{
			"caching", fmt.Sprintf("%s: `%s`, %.1f ms", goal, rival.name, job(rival)),
			fmt.Sprintf("%.2f: %.1f ms", own/job(rival), own), own <= job(rival)/2,
		})
	}
}

func (card *scorecard) tight(name string) {
	card.atMost(name, "reserves at most %.2f of the live peak", "%.3f", card.mean(reserved, oneStream), 1.05)
	if !card.plan.noSearch {
		card.atMost(name, "fits a device of %.2f on every trace", "%.3f", card.worst(smallestDevice, oneStream), 1.02)
	}
}

func (card *scorecard) atMost(name, goal, format string, of figure, limit float64) {
	if own := of(card.named(name)); limit > 0 {
		card.add(of, target{name, fmt.Sprintf(goal, limit), fmt.Sprintf(format, own), own <= limit})
	}
}

// add notes a target that rests on a figure. A resource that ran and lacks the figure has run out of memory.
func (card *scorecard) add(of figure, t target) {
	if !card.ran(t.resource) {
		return
	}
	if of(card.named(t.resource)) == 0 {
		t.measured, t.met = "out of memory", false
	}
	card.all = append(card.all, t)
}

func anyPeer(contender) bool { return true }

// bestPeer returns the eligible peer with the lowest figure, or a contender with no figures if there is none.
func (c *comparison) bestPeer(of figure, eligible func(contender) bool) (best contender) {
	for _, who := range c.contenders {
		if !who.ours && eligible(who) && of(who) > 0 && (of(best) == 0 || of(who) < of(best)) {
			best = who
		}
	}
	return best
}
