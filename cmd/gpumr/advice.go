package main

// The wording of the advice. It claims no more than the file shows.

import (
	"fmt"
	"math"
	"slices"
	"sort"
	"strings"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr/trace"
)

// leastGain is the share of the recorded allocator's memory below which a saving is within the error of the model.
const leastGain = 0.02

// advice returns whole sentences on which resource fits the smallest device, and on what that figure is worth.
func (s *sizing) advice() []string {
	switch {
	case s.summary.PeakUnknown:
		return []string{"No device can be named: the snapshot shows one moment, and the peak is unknown."}
	case !s.searchable():
		return []string{fmt.Sprintf("No device fits: this needs at least %s, and the search ends at %s.",
			size(s.demand.Peak), units.Format(lineup.LargestCapacity))}
	case len(s.ranked) == 0:
		return s.impossibleRequests()
	}
	comparison, noGain := s.comparison()
	lines := slices.Concat(s.impossibleRequests(), s.devices(noGain), s.refusedRequests(), s.unlistedMemory(),
		s.margins(), comparison, s.costsOfTightFits())
	if !s.ranked[0].Pooled {
		lines = append(lines, expectMore(s.ranked))
	}
	return append(lines, "Leave room for the driver's context and for other programs.")
}

// devices names each smallest device, and the resources that share it.
func (s *sizing) devices(noGain bool) (lines []string) {
	lead, best, other := "Use %s: this ", "fits a device of %s, ", "With %s it takes %s."
	best += fmt.Sprintf("also when it repeats %d times.", s.ranked[0].passes)
	if noGain {
		lead = "With %s, this "
	}
	if s.lowerBound() {
		best, other = "needs a device of at least %s.", "With %s it takes at least %s."
	}
	for rest, sentence := s.ranked, lead+best; len(rest) > 0; sentence = other {
		ties := sort.Search(len(rest), func(i int) bool { return rest[i].capacity > rest[0].capacity })
		lines = append(lines, fmt.Sprintf(sentence, eitherOf(rest[:ties]), units.Format(rest[0].capacity)))
		rest = rest[ties:]
	}
	return lines
}

func eitherOf(outcomes []outcome) string {
	names := make([]string, len(outcomes))
	for i, o := range outcomes {
		names[i] = o.Name
	}
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " or " + names[last]
	}
	return names[0]
}

// expectMore warns that the smallest devices of resources that are no pools read low.
func expectMore(unpooled []outcome) string {
	return "A real driver rounds and fragments, so expect " + eitherOf(unpooled) + " to take more."
}

// countedFailures returns the refused requests that the search has made.
func (s *sizing) countedFailures() []trace.Failure {
	return slices.DeleteFunc(slices.Clone(s.failures), func(f trace.Failure) bool { return f.Impossible })
}

func (s *sizing) impossibleRequests() []string {
	first := slices.IndexFunc(s.failures, func(f trace.Failure) bool { return f.Impossible })
	if first < 0 {
		return nil
	}
	f, others := s.failures[first], ""
	if n := len(s.failures) - len(s.countedFailures()) - 1; n > 0 {
		others = english.Sprintf(", or %d more like it", n)
	}
	return []string{
		fmt.Sprintf("No device could grant the request for %s at %s%s.", size(f.Size), f.Place, others),
		"Mend the program there first: no figure here counts such a request.",
	}
}

// refusedRequests says how the figures count the refused requests, and what those leave unknown.
func (s *sizing) refusedRequests() (lines []string) {
	counted := s.countedFailures()
	if len(counted) == 0 {
		return nil
	}
	worst := worstFailure(counted)
	if len(counted) == 1 {
		lines = append(lines, fmt.Sprintf("That counts the request for %s that was refused with %s live.",
			size(worst.Size), size(worst.Live)))
	} else {
		lines = append(lines, english.Sprintf(
			"That counts %d refused requests, each at its moment; the hardest to fit was for %s with %s live.",
			len(counted), size(worst.Size), size(worst.Live)))
	}
	switch {
	case s.failures[len(s.failures)-1].Final:
		lines = append(lines, "It is a lower bound: the recorded run ended at a refusal, and might have needed more later.")
	case s.lowerBound():
		lines = append(lines, "It is a lower bound: the recorded run went on without the memory, and might have "+
			"needed more with it.")
	default:
		lines = append(lines, "The recorded run got the memory when it asked again, and that is not counted twice.")
	}
	if s.grantedCapacity > 0 && s.grantedCapacity < s.ranked[0].capacity {
		lines = append(lines, fmt.Sprintf("What the run was granted fits a device of %s with %s.",
			units.Format(s.grantedCapacity), s.ranked[0].Name))
	}
	return lines
}

func (s *sizing) unlistedMemory() (lines []string) {
	if bytes := s.demand.Unlisted; bytes > 0 {
		lines = append(lines, "The sizes include "+size(bytes)+" that the profile counts as live but does not list.")
	}
	if bytes := s.demand.PrivateIdle; bytes > 0 {
		lines = append(lines, "The sizes include "+size(bytes)+" that private pools, such as a graph's, keep idle.")
	}
	return lines
}

// comparison sets the best figure against what the recorded allocator needed for the same requests. What that allocator
// reserved is only an upper bound on its need, since it keeps free memory for as long as the device has room.
func (s *sizing) comparison() (lines []string, noGain bool) {
	levels, needed := s.trace.Reserved, s.summary.PeakReserved
	if len(levels) == 0 || levels[0].Event > 0 || needed < s.summary.PeakLive+s.demand.Unlisted {
		if s.trace.Format == "" || s.trace.Format == trace.Minimalloc { // there was no allocator
			return nil, false
		}
		return []string{"The file does not say what the recorded allocator needed, so the gain is unknown."}, false
	}

	// At worst the recorded allocator would have taken a new segment for each request that it refused.
	claim, leastHeld := "The recorded allocator ran this in "+size(needed), int64(math.MaxInt64)
	counted := s.countedFailures()
	for _, f := range counted {
		held := max(levels[sort.Search(len(levels), func(i int) bool { return levels[i].Event > f.Event })-1].Bytes, f.Live)
		needed, leastHeld = max(needed, held+f.Size), min(leastHeld, held)
	}
	if len(counted) > 0 {
		claim = "To grant what it refused, the recorded allocator would have needed up to " + size(needed)
	}

	best := s.ranked[0]
	gain := needed - int64(best.capacity)
	if len(counted) > 0 && int64(best.capacity) <= leastHeld {
		return []string{claim + ".", fmt.Sprintf("It held %s when it refused, and that would have been enough for %s.",
			size(leastHeld), best.Name)}, false
	}
	if float64(gain) < leastGain*float64(needed) {
		return []string{claim + ", so there is no real gain."}, true
	}
	lines = []string{fmt.Sprintf("%s, so the gain is at most %s (%.0f%%).",
		claim, size(gain), 100*float64(gain)/float64(needed))}
	if len(counted) == 0 {
		lines = append(lines, "It keeps free memory while there is room, so it too may fit a smaller device.")
	}
	return lines, false
}

func (s *sizing) margins() []string {
	unsettled := slices.DeleteFunc(slices.Clone(s.ranked), func(o outcome) bool { return !o.hasMargin })
	if len(unsettled) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("With %s, the size includes a margin of %d%%, as blocks may go elsewhere in a long run.",
		eitherOf(unsettled), marginPercent)}
}

// costsOfTightFits warns of each pool that fits its smallest device only by taking or moving memory in every warm pass.
func (s *sizing) costsOfTightFits() (lines []string) {
	for _, o := range s.ranked {
		if o.driverTimePerPass > 0 {
			lines = append(lines, fmt.Sprintf("At %s, %s spends %s a warm pass in the driver (modelled).",
				units.Format(o.capacity), o.Name, duration(o.driverTimePerPass)))
		}
	}
	return lines
}
