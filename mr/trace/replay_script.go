package trace

import (
	"cmp"
	"slices"

	"github.com/gpumr/gpumr/mr"
)

// A script is a trace with every decision made beforehand, so that the timed loop only calls the resource.
type script struct {
	ops       []op
	steps     []step
	leftovers []op // the frees of what ops leaves live
	slotCount int
}

// An op is an event cut down to what the timed loop reads.
type op struct {
	size      int
	slot      int32
	stream    int32 // Event.Stream + 1, so that 0 is the nil stream
	event     int32
	alignBits uint8
	free      bool
}

func (o *op) layout() mr.Layout { return mr.Layout{Size: o.size, Align: 1 << (o.alignBits & 63) >> 1} }

// A step is a run of ops that is timed in one piece. It begins where the step before ends.
type step struct {
	end int
	wait
}

// A wait orders one stream after another. The zero wait does nothing.
type wait struct{ waiter, awaited int32 }

// newScript returns the script of a valid trace, in steps of at most stepOps operations.
func newScript(t *Trace, stepOps int) script {
	s := script{ops: make([]op, 0, len(t.Events)), slotCount: t.Slots}
	allocation := make([]int, t.Slots) // by slot: the index of its op
	lastWait := map[wait]int{}         // the index of the op that it came before
	stepStart := 0
	for i := range t.Events {
		e := &t.Events[i]
		if e.Action == Fail || e.Size == 0 {
			continue
		}
		o, n := op{int(e.Size), e.Slot, e.Stream + 1, int32(i), e.alignBits, e.Action == Free}, len(s.ops)
		var needed wait
		if !o.free {
			allocation[o.slot] = n
		} else if from := s.ops[allocation[o.slot]].stream; from != o.stream && from != 0 {
			// One wait covers every block that was allocated before it.
			if w := (wait{o.stream, from}); lastWait[w] <= allocation[o.slot] {
				needed, lastWait[w] = w, n
			}
		}
		if n == 0 || n-stepStart == stepOps || needed != (wait{}) {
			s.steps, stepStart = append(s.steps, step{wait: needed}), n
		}
		s.ops = append(s.ops, o)
		s.steps[len(s.steps)-1].end = len(s.ops)
	}
	s.leftovers = s.freesAfter(len(s.ops))
	return s
}

// freesAfter returns the frees of the blocks that are live after n ops: oldest first, each on its allocation's stream.
func (s *script) freesAfter(n int) []op {
	frees := make([]op, s.slotCount)
	for _, o := range s.ops[:n] {
		o.free = !o.free
		frees[o.slot] = o
	}
	frees = slices.DeleteFunc(frees, func(o op) bool { return !o.free })
	slices.SortFunc(frees, func(a, b op) int { return cmp.Compare(a.event, b.event) })
	return frees
}
