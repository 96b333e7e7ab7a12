package trace

import (
	"cmp"
	"errors"
	"slices"

	"github.com/gpumr/gpumr/internal/units"
)

// This file places blocks for outputs that draw them, where no two live blocks may overlap. A source may have no
// addresses, or made-up ones that only tell blocks apart.

const (
	addressLimit = 1 << 53 // JavaScript's numbers are exact below it
	packBase     = 1 << 32
	blockGrain   = 512     // PyTorch's rounding of a block
	segmentGrain = 2 << 20 // and its smallest segment
)

// extent is the range that a block of some size takes up. An empty one still needs an address to itself.
func extent(addr uint64, size int64) span { return span{addr, max(size, 1)} }

// addresses returns an address for each event, such that live blocks never overlap and all lie below 2^53.
// They are the source's own if those will do. The trace must be valid.
func (t *Trace) addresses() (addrs []uint64, own bool, err error) {
	if !t.HasAddresses || !t.drawable() {
		addrs, err = t.pack()
		return addrs, false, err
	}
	addrs = make([]uint64, len(t.Events))
	for i := range t.Events {
		addrs[i] = t.Events[i].Addr
	}
	return addrs, true, nil
}

func (t *Trace) drawable() bool {
	var free addressSet
	free.add(span{0, addressLimit})
	held := make([]uint64, t.Slots)
	for _, e := range t.Events {
		switch block := extent(e.Addr, e.Size); {
		case e.Action == Fail:
		case e.Action == Free && held[e.Slot] == e.Addr:
			free.add(block)
		case e.Action == Allocate && e.Addr < addressLimit && free.covers(block):
			free.remove(block)
			held[e.Slot] = e.Addr
		default:
			return false
		}
	}
	return true
}

// pack makes up addresses by first fit.
func (t *Trace) pack() ([]uint64, error) {
	var free addressSet
	free.add(span{packBase, addressLimit - packBase})
	addrs, held := make([]uint64, len(t.Events)), make([]uint64, t.Slots)
	for i, e := range t.Events {
		switch size := units.RoundUp(max(e.Size, 1), blockGrain); e.Action {
		case Allocate:
			addr, ok := free.firstFit(size)
			if !ok {
				return nil, errors.New(t.place(i) + " does not fit in 8 PiB of addresses")
			}
			free.remove(span{addr, size})
			addrs[i], held[e.Slot] = addr, addr
		case Free:
			addrs[i] = held[e.Slot]
			free.add(span{addrs[i], size})
		}
	}
	return addrs, nil
}

// segmentsHoldBlocks reports whether the trace's own segments are apart, and hold every block at every step.
// Like PyTorch's viewer, it starts from the end and undoes the history.
func (t *Trace) segmentsHoldBlocks(final []placedBlock) bool {
	var reserved addressSet
	var end uint64
	for _, seg := range t.segments {
		if seg.size == 0 || seg.addr < end || seg.addr >= addressLimit {
			return false
		}
		end = seg.end()
		reserved.add(seg.span)
	}
	for _, block := range final {
		i, found := slices.BinarySearchFunc(t.segments, block.addr, func(s segment, addr uint64) int {
			return cmp.Compare(s.addr, addr)
		})
		if !found {
			i--
		}
		if i < 0 || block.end() > t.segments[i].end() {
			return false
		}
	}
	changes := t.segmentChanges
	for i := len(t.Events); i >= 0; i-- {
		if i < len(t.Events) && t.Events[i].Action != Fail {
			if block := extent(t.Events[i].Addr, t.Events[i].Size); !reserved.covers(block) {
				return false
			}
		}
		for ; len(changes) > 0 && changes[len(changes)-1].event >= i; changes = changes[:len(changes)-1] {
			switch change := changes[len(changes)-1]; {
			case change.size == 0 || change.addr >= addressLimit:
				return false
			case change.release:
				reserved.add(change.span)
			case reserved.covers(change.span):
				reserved.remove(change.span)
			default:
				return false
			}
		}
	}
	return true
}

// coveringSegments makes up segments that hold every block for the whole trace. It keeps those of known that no
// block crosses.
func (t *Trace) coveringSegments(addrs []uint64, known []segment) []segment {
	segments := slices.DeleteFunc(slices.Clone(known), func(s segment) bool {
		return s.size == 0 || s.addr >= addressLimit
	})
	grain := uint64(segmentGrain)
	if len(segments) > 0 {
		grain = 1
	}
	seen := map[span]bool{}
	for i, e := range t.Events {
		if e.Action != Allocate {
			continue
		}
		lo := addrs[i] / grain * grain
		if s := (span{lo, int64(units.RoundUp(extent(addrs[i], e.Size).end(), int(grain)) - lo)}); !seen[s] {
			seen[s], segments = true, append(segments, segment{span: s, stream: t.handle(e.Stream)})
		}
	}
	slices.SortStableFunc(segments, func(a, b segment) int { return cmp.Compare(a.addr, b.addr) })
	merged := segments[:0]
	for _, seg := range segments {
		if n := len(merged); n > 0 && seg.addr < merged[n-1].end() {
			last := &merged[n-1]
			last.size = int64(max(last.end(), seg.end()) - last.addr)
		} else {
			merged = append(merged, seg)
		}
	}
	return merged
}

// A placedBlock is a live block and its allocation.
type placedBlock struct {
	span
	event *Event
}

// finalBlocks returns the blocks that are live at the end, by address.
func (t *Trace) finalBlocks(addrs []uint64) []placedBlock {
	blocks := make([]placedBlock, t.Slots)
	for i := range t.Events {
		switch e := &t.Events[i]; e.Action {
		case Allocate:
			blocks[e.Slot] = placedBlock{extent(addrs[i], e.Size), e}
		case Free:
			blocks[e.Slot].event = nil
		}
	}
	blocks = slices.DeleteFunc(blocks, func(b placedBlock) bool { return b.event == nil })
	slices.SortFunc(blocks, func(a, b placedBlock) int { return cmp.Compare(a.addr, b.addr) })
	return blocks
}
