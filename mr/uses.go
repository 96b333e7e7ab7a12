package mr

import (
	"cmp"
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
)

// fewUses is how far back a new use is compared with the others. Repeats from further back do no harm, and are dropped
// when the slice is full, so adding a use takes constant time on average however many there are.
const fewUses = 16

// Uses is the account of who still uses a block: streams, graphs and exports. Buffers, arenas, pools and adaptors all
// keep theirs in one. The zero Uses is empty. Its owner locks it.
type Uses struct {
	streams []*Stream   // their fences are taken when they are needed, so a use costs no driver call
	fences  []Fence     // simple ones, and held joins
	addr    driver.Addr // of the block, if known, for the race detector
}

// Add records that work on s uses the block: the work queued by the time of the free or, if s is volatile, by now.
// A capturing stream stands for its graph too. The nil stream is ignored.
func (u *Uses) Add(s *Stream) error {
	if s == nil {
		return nil
	}
	if s.Capturing() && u.addr != 0 {
		s.dev.ResidencyOf(u.addr).NoteCapture(s)
	}
	if s.Volatile() || s.Capturing() || s.Closed() {
		f, err := s.ReuseFence()
		if u.AddFence(f); err != nil || s.Volatile() || s.Closed() {
			return err
		}
	}
	if slices.Contains(lastFew(u.streams), s) {
		return nil
	}
	// Closed streams are dropped, or a long-lived block would collect a stream for every request.
	if len(u.streams) == cap(u.streams) {
		u.streams = prune(distinct(u.streams), func(old *Stream) bool { return old.Closed() && u.Add(old) == nil })
	}
	u.streams = append(u.streams, s)
	return nil
}

// AddFence records that the block is in use until f completes.
func (u *Uses) AddFence(f Fence) {
	f.reuse().eachPart(func(part Fence) bool {
		recent := lastFew(u.fences)
		switch i := slices.IndexFunc(recent, func(old Fence) bool { return old.source() == part.source() }); {
		case i < 0:
			if len(u.fences) == cap(u.fences) {
				u.fences = prune(latestOfEach(u.fences), u.finished)
			}
			u.fences = append(u.fences, part)
		case recent[i].mark < part.mark:
			recent[i] = part
		}
		return true
	})
}

func lastFew[T any](uses []T) []T { return uses[max(0, len(uses)-fewUses):] }

// prune deletes from a full slice, and leaves room for as many uses as remain, which then pay for the next call.
func prune[T any](uses []T, drop func(T) bool) []T {
	uses = slices.DeleteFunc(uses, drop)
	return slices.Grow(uses, len(uses))
}

// distinct deletes repeats in place.
func distinct(streams []*Stream) []*Stream {
	if len(streams) <= fewUses {
		return streams
	}
	seen := make(map[*Stream]bool, len(streams))
	return slices.DeleteFunc(streams, func(s *Stream) (repeat bool) {
		repeat, seen[s] = seen[s], true
		return repeat
	})
}

// latestOfEach deletes in place all but the latest fence of each source.
func latestOfEach(fences []Fence) []Fence {
	if len(fences) <= fewUses {
		return fences
	}
	kept, places := fences[:0], make(map[fenceSource]int, len(fences))
	for _, f := range fences {
		if i, repeat := places[f.source()]; !repeat {
			places[f.source()], kept = len(kept), append(kept, f)
		} else if kept[i].mark < f.mark {
			kept[i] = f
		}
	}
	return slices.Delete(fences, len(kept), len(fences))
}

// finished reports whether a use can be forgotten. An error counts as "not yet": it comes up again after the free.
func (u *Uses) finished(f Fence) bool {
	done, _ := f.Done()
	if done {
		u.declare(f)
	}
	return done
}

// declare tells the race detector that the block's free follows f, whether or not the program waits for it.
func (u *Uses) declare(f Fence) {
	if f.join != nil {
		parts, _ := f.join.state()
		for _, part := range parts {
			u.declare(part)
		}
	} else if f.stamp != nil && u.addr != 0 {
		f.stamp.Covers(u.addr)
	}
}

// Fence returns a fence, as from [Stream.ReuseFence], on every use and on the work queued on s, which may be nil.
func (u *Uses) Fence(s *Stream) (Fence, error) {
	var room [4]Fence
	parts, err := u.appendFences(room[:0], s)
	if err != nil {
		return Fence{}, err
	}
	own, err := s.ReuseFence()
	if own != (Fence{}) {
		u.declare(own)
		parts = append(parts, own)
	}
	return joinFences(parts), err
}

// Beyond returns a fence on the unfinished uses that later work on s would not follow, or the zero Fence if there are
// none. With a nil stream that is all the unfinished uses.
func (u *Uses) Beyond(s *Stream) (Fence, error) {
	var room [4]Fence
	parts, err := u.appendFences(room[:0], s)
	return joinFences(slices.DeleteFunc(parts, func(f Fence) bool {
		return f.eachPart(func(part Fence) bool { return s != nil && part.line == &s.line || u.finished(part) })
	})), err
}

// appendFences appends a fence for each use, bar the work on one stream.
func (u *Uses) appendFences(parts []Fence, except *Stream) ([]Fence, error) {
	parts = append(parts, u.fences...)
	for _, s := range u.streams {
		if s == except {
			continue
		}
		f, err := s.ReuseFence()
		if err != nil {
			return nil, err
		}
		if f != (Fence{}) {
			parts = append(parts, f)
		}
	}
	for _, f := range parts {
		u.declare(f)
	}
	return parts, nil
}

// FreeStream returns the stream on which to free a block of dev, so that the free follows every use and the work on s.
// That is s itself if the other uses are finished. Otherwise it is a closed stream that stands for all of them: it
// costs no driver call, makes no real stream wait, and passes through any adaptor.
func (u *Uses) FreeStream(dev *Device, s *Stream) (*Stream, error) {
	beyond, err := u.Beyond(s)
	if err != nil || beyond == (Fence{}) {
		return s, err
	}
	return u.standIn(dev, s, beyond)
}

// standIn returns a stream whose work is that on s and that before f.
func (u *Uses) standIn(dev *Device, s *Stream, f Fence) (*Stream, error) {
	own, err := s.ReuseFence()
	if err != nil {
		return nil, err
	}
	u.declare(own)
	return newStandIn(cmp.Or(dev, s.Device()), Fence{join: &join{parts: []Fence{own, f}}}, u.addr), nil
}

// queued returns a fence on the work that has been queued so far. Of an open graph that is its launches, and an export
// has none. Unlike the others, a wait for this fence is the program's own.
func (u *Uses) queued() (Fence, error) {
	all, err := u.appendFences(nil, nil)
	return joinFences(appendQueued(nil, all)), err
}

// appendQueued appends the simple fences that some others are made of, whether or not those are held.
func appendQueued(marks, fences []Fence) []Fence {
	for _, f := range fences {
		if f.join == nil {
			marks = append(marks, f.in(tolerant))
		} else {
			parts, _ := f.join.state()
			marks = appendQueued(marks, parts)
		}
	}
	return marks
}

// Condense is for uses that many streams will each have to follow. If there are many fences, it drops the finished
// ones, and replaces those of each device by that of one closed stream that waits for them. If that fails, they stay.
func (u *Uses) Condense() {
	if len(u.fences) <= fewUses {
		return
	}
	byDevice := map[*Device][]Fence{}
	u.fences = slices.DeleteFunc(u.fences, func(f Fence) bool {
		if f.join == nil && !u.finished(f) {
			u.declare(f)
			byDevice[f.line.dev] = append(byDevice[f.line.dev], f)
		}
		return f.join == nil
	})
	for dev, fences := range byDevice {
		if len(fences) > 1 {
			if relay, err := dev.relay(joinFences(fences)); err == nil {
				fences = []Fence{relay.reuse()}
			}
		}
		u.fences = append(u.fences, fences...)
	}
}

// Empty reports whether there is no use on record.
func (u *Uses) Empty() bool { return len(u.streams)+len(u.fences) == 0 }

// Clear forgets every use.
func (u *Uses) Clear() {
	u.streams, u.fences = slices.Delete(u.streams, 0, len(u.streams)), slices.Delete(u.fences, 0, len(u.fences))
}

func (u *Uses) clone() Uses {
	return Uses{streams: slices.Clone(u.streams), fences: slices.Clone(u.fences), addr: u.addr}
}
