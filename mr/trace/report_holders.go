package trace

import (
	"cmp"
	"regexp"
	"slices"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/trace/internal/report"
)

// This file groups blocks into holders. A holder goes by all of the program's own frames and not only by the innermost,
// which is often a helper that allocates for everyone.

// A callPath is the part of a stack that tells holders apart.
type callPath struct {
	// frames has the program's own frames, innermost first. If there are none, it has the nearest other frame.
	frames []int32
	// callee is the innermost frame of an installed package that the program's own code called, or noFrame.
	callee int32
}

const noFrame = -1

func callPathOf(stack []int32, distances []distance) callPath {
	path := callPath{callee: noFrame}
	for _, frame := range stack {
		switch d := distances[frame]; {
		case d == ownCode && !slices.Contains(path.frames, frame): // the depth of a recursion makes no new holder
			path.frames = append(path.frames, frame)
		case d <= installedPackage && path.frames == nil && path.callee == noFrame:
			path.callee = frame
		}
	}
	if path.frames == nil && len(stack) > 0 {
		nearest := slices.MinFunc(stack, func(a, b int32) int { return cmp.Compare(distances[a], distances[b]) })
		return callPath{frames: []int32{nearest}, callee: noFrame}
	}
	return path
}

// callPaths returns the distinct call paths, the empty one first, and the index of each stack's.
func (t *Trace) callPaths(distances []distance) (paths []callPath, byStack []int32) {
	type key struct {
		frames string
		callee int32
	}
	paths, byStack = []callPath{{callee: noFrame}}, make([]int32, max(len(t.Stacks), 1))
	ids := map[key]int32{{callee: noFrame}: 0}
	for i, stack := range t.Stacks {
		path := callPathOf(stack, distances)
		k := key{string(raw.Bytes(path.frames)), path.callee}
		if _, known := ids[k]; !known {
			ids[k], paths = int32(len(paths)), append(paths, path)
		}
		byStack[i] = ids[k]
	}
	return paths, byStack
}

// labelNumber matches a number that stands alone, as in "step 17" but not in "fp16".
var labelNumber = regexp.MustCompile(`(^|[^\pL\d])\d+`)

// labelPatterns returns each label with # for its numbers. A leak whose blocks are labelled by step is then one holder.
func (t *Trace) labelPatterns() []string {
	patterns := make([]string, max(len(t.Labels), 1))
	for i, label := range t.Labels {
		patterns[i] = labelNumber.ReplaceAllString(label, "$1#")
	}
	return patterns
}

// An origin is what the blocks of one holder share: a label's pattern and a call path or, with neither, a size.
type origin struct {
	pattern string
	path    int32
	size    int64
}

// A holderTally is a holder, and the figures that rank it.
type holderTally struct {
	report.Holder
	atPeak, atEnd int64
	area          float64 // on the map, which ranks those that hold nothing at either moment
	rank          int
}

// maxHolders keeps the page small when nearly every block has a size of its own.
const maxHolders = 1000

// listHolders groups the blocks by origin, and ranks the groups by what they hold at the peak or at the end.
func (t *Trace) listHolders(data *report.Data, liveRanges []liveRange, distances []distance) {
	paths, pathOfStack := t.callPaths(distances)
	patterns := t.labelPatterns()
	var tallies []*holderTally
	byOrigin, byBlock := map[origin]*holderTally{}, make([]*holderTally, len(liveRanges))
	for i, l := range liveRanges {
		e := &t.Events[l.start]
		o, label := origin{pattern: patterns[e.Label], path: pathOfStack[e.Stack]}, ""
		sized := o == origin{}
		if sized {
			o.size = e.Size
		} else if o.pattern != "" {
			label = t.Labels[e.Label]
		}
		tally := byOrigin[o]
		if tally == nil {
			tally = &holderTally{Holder: report.Holder{
				Label: label, Frames: paths[o.path].frames, Callee: paths[o.path].callee, Sized: sized, Size: o.size,
			}}
			byOrigin[o], tallies = tally, append(tallies, tally)
		} else if tally.Label != label {
			tally.Label = o.pattern
		}
		byBlock[i] = tally
		tally.area += float64(e.Size) * float64(l.end-l.start)
		if l.start <= data.PeakEvent && data.PeakEvent < l.end {
			tally.atPeak += e.Size
		}
		if l.end == len(t.Events) {
			tally.atEnd += e.Size
		}
	}

	slices.SortStableFunc(tallies, func(a, b *holderTally) int {
		return cmp.Or(cmp.Compare(max(b.atPeak, b.atEnd), max(a.atPeak, a.atEnd)), cmp.Compare(b.area, a.area))
	})
	for rank, tally := range tallies {
		if tally.rank = min(rank, maxHolders); rank < maxHolders {
			data.Holders = append(data.Holders, tally.Holder)
		}
	}
	if len(tallies) > maxHolders {
		data.Holders = append(data.Holders, report.Holder{Label: "other holders", Callee: noFrame})
	}
	for _, tally := range byBlock {
		data.Blocks.Holder.Append(int64(tally.rank))
	}
}
