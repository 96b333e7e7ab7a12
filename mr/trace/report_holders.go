package trace

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpumr/gpumr/mr/trace/internal/report"
)

func (t *Trace) reportFrames() []report.Frame {
	frames := make([]report.Frame, len(t.Frames))
	for i, f := range t.Frames {
		frames[i] = report.Frame{Function: f.Function, Library: f.distance() >= framework}
		if f.Line > 0 {
			frames[i].Place = fmt.Sprintf("%s:%d", f.File, f.Line)
		} else if f.File != "??" { // PyTorch's word for unknown
			frames[i].Place = f.File
		}
	}
	return frames
}

// How far a frame is from the code that a reader can change.
const (
	program      = iota
	backwardStep // all there is to go by in PyTorch's backward pass, which has no Python frames
	framework
	operator
	internals
)

const autograd = "torch::autograd::generated::"

func (f Frame) distance() int {
	file := "/" + strings.ReplaceAll(f.File, `\`, "/")
	switch python := strings.HasSuffix(file, ".py") || strings.Contains(file, "/<ipython-input"); {
	case python && (strings.Contains(file, "/torch/") || strings.Contains(file, "/einops/")):
		return framework
	case python || strings.HasSuffix(file, ".go"):
		return program
	case strings.HasPrefix(f.Function, autograd) || strings.Contains(f.Function, "::AccumulateGrad::apply"):
		return backwardStep
	case strings.Contains(f.Function, "empty"): // what every operator allocates with
	case strings.HasPrefix(f.Function, "at::native::") || strings.HasPrefix(f.Function, "at::_ops::"):
		return operator
	}
	return internals
}

var namespaces = strings.NewReplacer("(anonymous namespace)::", "", autograd+"details::", "", autograd, "")

// shortName cuts a C++ function's parameters and long namespaces, and leaves any other name as it is.
func shortName(function string) string {
	if strings.Contains(function, "::") {
		function, _, _ = strings.Cut(namespaces.Replace(function), "(")
	}
	return function
}

// An origin is what the blocks of one holder share: a label and a call site or, with neither, a size.
type origin struct {
	label int32
	site  int32 // a frame, or -1
	size  int64
}

// origins returns a function that gives an allocation's origin.
func (t *Trace) origins() func(*Event) origin {
	distances := make([]int, len(t.Frames))
	for i, f := range t.Frames {
		distances[i] = f.distance()
	}
	sites := slices.Repeat([]int32{-1}, max(len(t.Stacks), 1))
	for i, stack := range t.Stacks {
		if len(stack) > 0 {
			sites[i] = slices.MinFunc(stack, func(a, b int32) int { return distances[a] - distances[b] })
		}
	}
	return func(e *Event) origin {
		if e.Label == 0 && sites[e.Stack] < 0 {
			return origin{site: -1, size: e.Size}
		}
		return origin{label: e.Label, site: sites[e.Stack]}
	}
}

func (t *Trace) holderOf(o origin, frames []report.Frame) report.Holder {
	var h report.Holder
	if o.site >= 0 {
		h.Name, h.Place = shortName(frames[o.site].Function), frames[o.site].Place
	}
	switch {
	case o.label != 0 && o.site >= 0:
		h.Name = t.Labels[o.label] + ": " + h.Name
	case o.label != 0:
		h.Name = t.Labels[o.label]
	case o.site < 0:
		h.Sized, h.Size = true, o.size
	}
	return h
}

// maxHolders keeps the page small when nearly every block has a size of its own.
const maxHolders = 1000

// listHolders groups the blocks by origin, and ranks the groups by what they hold at the peak.
func (t *Trace) listHolders(data *report.Data, liveRanges []liveRange) {
	type tally struct {
		report.Holder
		largest int64   // block at the peak
		area    float64 // on the map, which ranks those that hold nothing at the peak
		rank    int
	}
	var tallies []*tally
	originOf, byOrigin, byBlock := t.origins(), map[origin]*tally{}, make([]*tally, len(liveRanges))
	for i, l := range liveRanges {
		e := &t.Events[l.start]
		o := originOf(e)
		sum := byOrigin[o]
		if sum == nil {
			sum = &tally{Holder: t.holderOf(o, data.Frames)}
			byOrigin[o], tallies = sum, append(tallies, sum)
		}
		byBlock[i] = sum
		sum.area += float64(e.Size) * float64(l.end-l.start)
		if l.start <= data.PeakEvent && data.PeakEvent < l.end {
			sum.Bytes, sum.Blocks = sum.Bytes+e.Size, sum.Blocks+1
			if e.Size > sum.largest {
				sum.largest, sum.Stack = e.Size, e.Stack
			}
		}
	}
	slices.SortStableFunc(tallies, func(a, b *tally) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(b.area, a.area))
	})
	rest := report.Holder{Name: "other holders"}
	for rank, sum := range tallies {
		if sum.rank = min(rank, maxHolders); rank < maxHolders {
			data.Holders = append(data.Holders, sum.Holder)
		} else {
			rest.Bytes, rest.Blocks = rest.Bytes+sum.Bytes, rest.Blocks+sum.Blocks
		}
	}
	if len(tallies) > maxHolders {
		data.Holders = append(data.Holders, rest)
	}
	for _, sum := range byBlock {
		data.Blocks.Holder.Append(int64(sum.rank))
	}
}
