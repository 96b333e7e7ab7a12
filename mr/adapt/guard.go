package adapt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// The bytes that [Guard] writes. Neither poison makes a plausible number.
const (
	guardByte = 0xFD
	newByte   = 0xFF // NaN in every float format, and -1 as an integer
	freedByte = 0xDD

	guardSize = mr.DefaultAlign
)

// ErrOverrun says that something wrote outside a block from [Guard].
var ErrOverrun = errors.New("write out of bounds")

// Guard finds writes out of bounds, and shows up reads of memory that is unset or freed. It puts 256 guard bytes on
// either side of each block, and fills the block with 0xFF when it is new and with 0xDD when it is freed.
//
// It is for debugging: a free waits for the block's work, to read the guards. If they are damaged, the error matches
// [ErrOverrun] and says where. The block is then still live, with its guards mended, and can be freed again.
// A block that is allocated or freed in a capture, or that an open graph or an export still uses, is neither checked
// nor filled, nor is one whose pool is asleep or has dropped its contents.
// A free that the upstream fails leaves the block live, but already filled.
//
// Only a growable block is resized in place. That waits and checks as a free does, and moves the guard behind it.
func Guard[P mr.Pointer](r mr.MemoryResource[P]) mr.MemoryResource[P] {
	return &guarded[P]{decorator: decorator[P]{orMissing(r)}, filler: newFiller(r)}
}

type guarded[P mr.Pointer] struct {
	decorator[P]
	filler[P]
	liveBlocks[P, guardNote]
}

type guardNote struct {
	dev     *mr.Device // of the stream that the block was allocated on
	written mr.Fence   // on the fills of the guards
	drops   int        // of the block's residency, when the guards were written
	unset   bool       // those fills are in a graph, which may never be launched, or could not be made
}

// padded returns the layout that holds l between guards, and the block's offset in it.
func padded(l mr.Layout) (outer mr.Layout, offset int) {
	offset = max(guardSize, l.Align)
	outer = mr.Layout{Size: offset + l.Size + guardSize, Align: l.Align}
	if l.Room > 0 {
		outer.Room = offset + l.Room + guardSize
	}
	return outer, offset
}

func (g *guarded[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := l.Check(); err != nil || l.Empty() {
		return 0, err
	}
	outer, offset := padded(l)
	ticket := ticketIf(g.properties.Owned(), g.upstream)
	base, err := g.upstream.Allocate(outer, s)
	if err != nil {
		return 0, err
	}
	p := base + P(offset)
	if err := ticket.ClaimWith(p, keepWhileFilling); err != nil {
		return 0, err
	}
	note := guardNote{dev: s.Device(), unset: s.Capturing(), drops: g.dropsAt(p)}
	err = g.dev.Housekeep(func() error { return g.fillBetweenGuards(p, l, 0, s) })
	if err == nil {
		note.written, err = s.ReuseFence()
	}
	if err == nil {
		p, err = g.add(g, ticket, p, l, s, note)
	}
	if err != nil {
		return 0, rollBack(err, g.upstream, base, outer, s)
	}
	return p, nil
}

// dropsAt counts the times that a pool has slept with no backup, and so lost the guards of the block at p.
func (g *guarded[P]) dropsAt(p P) int { return g.dev.ResidencyOf(driver.Addr(p)).Drops() }

// writeGuards stops at the first failure, as does its caller, so that at most one fill is left unfinished.
func (f filler[P]) writeGuards(p P, l mr.Layout, s *mr.Stream) error {
	if err := f.fill(p-guardSize, guardSize, guardByte, s); err != nil {
		return err
	}
	return f.fill(p+P(l.Size), guardSize, guardByte, s)
}

// fillBetweenGuards writes a block's guards, and poisons its bytes from an offset on.
func (f filler[P]) fillBetweenGuards(p P, l mr.Layout, offset int, s *mr.Stream) error {
	if err := f.writeGuards(p, l, s); err != nil {
		return err
	}
	return f.fill(p+P(offset), l.Size-offset, newByte, s)
}

func (g *guarded[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return g.table.Free(p, l, func(note guardNote, _ mr.Uses) error {
		f := g.through(cmp.Or(note.dev, s.Device()))
		err := f.dev.Housekeep(func() error {
			if idle, err := g.inspect(f, p, l, s, note); !idle || err != nil {
				return err
			}
			return f.fill(p, l.Size, freedByte, nil)
		})
		if err != nil {
			return err
		}
		outer, offset := padded(l)
		return g.upstream.Deallocate(p-P(offset), outer, s)
	})
}

var errGuardMoves = fmt.Errorf("%w: a guarded block moves to grow, which shows up its old pointers", mr.ErrUnsupported)

func (g *guarded[P]) Resize(c mr.Resizing[P]) error {
	if c.Layout.Room == 0 {
		return errGuardMoves
	}
	var fillErr error
	err := g.table.Resize(c, func(note guardNote, _ mr.Uses) (guardNote, error) {
		outer, offset := padded(c.Layout)
		pass := func() error { return mr.Resize(g.upstream, c.Ptr-P(offset), outer, outer.Size+c.Change(), c.Stream) }
		if c.Change() == 0 {
			return note, pass()
		}
		f, idle := g.through(cmp.Or(note.dev, c.Stream.Device())), false
		err := f.dev.Housekeep(func() (err error) {
			idle, err = g.inspect(f, c.Ptr, c.Layout, c.Stream, note)
			return err
		})
		if err == nil {
			err = pass()
		}
		if err != nil {
			return note, err
		}
		note, fillErr = f.moveGuard(c, note, idle)
		return note, nil
	})
	if fillErr != nil && c.Change() > 0 { // a fill in host order may still be running, so the bytes are not handed out
		return rollBackGrowth(fillErr, g, c)
	}
	return err
}

// moveGuard writes the guards of a block that has just been resized, and returns its note and any failure of a fill.
// After a failure the block goes unchecked. That is also so after a shrink of a block that is not idle, where a graph
// may use the guard's bytes.
func (f filler[P]) moveGuard(c mr.Resizing[P], note guardNote, idle bool) (guardNote, error) {
	var err error
	s := c.Stream
	switch {
	case c.Change() > 0:
		err = f.fillBetweenGuards(c.Ptr, c.Resized(), c.Layout.Size, s)
	case idle:
		s, err = nil, f.dev.Housekeep(func() error { return f.writeGuards(c.Ptr, c.Resized(), nil) })
	default:
		note.unset = true
		return note, nil
	}
	written, failure := fenceBehind(s, note.written)
	note.written, note.unset = written, note.unset || err != nil || failure != nil
	return note, err
}

// inspect waits for the block's work and checks the guards, if it can, and reports whether it has. It works in host
// order, as s may be closed.
func (g *guarded[P]) inspect(f filler[P], p P, l mr.Layout, s *mr.Stream, note guardNote) (bool, error) {
	if s.Capturing() || note.unset || g.dropsAt(p) != note.drops {
		return false, nil
	}
	if err := g.dev.Accepts(p.Kind(), s); err != nil {
		return false, err
	}
	below, err := mr.UsesOf(g.upstream, p)
	if err != nil {
		return false, err
	}
	idle, err := fenceBehind(s, below, note.written)
	if err != nil || idle.Held() {
		return false, err
	}
	if err := idle.Wait(context.Background()); err != nil {
		return false, err
	}
	err = errors.Join(f.checkGuard(p, l, -guardSize), f.checkGuard(p, l, l.Size))
	switch {
	case errors.Is(err, ErrOverrun):
		return false, errors.Join(err, f.writeGuards(p, l, nil))
	case errors.Is(err, mr.ErrClosed), errors.Is(err, mr.ErrDeviceLost), errors.Is(err, mr.ErrAsleep):
		return false, nil // it cannot be read, but may yet be freed
	}
	return err == nil, err
}

func (f filler[P]) checkGuard(p P, l mr.Layout, offset int) error {
	found := make([]byte, guardSize)
	view, err := mr.ViewOf[byte](f.dev, p+P(offset), guardSize)
	if err == nil {
		err = view.Download(context.Background(), found, nil)
	}
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(found, func(b byte) bool { return b != guardByte }); i >= 0 {
		return fmt.Errorf("%w: at offset %d of the block of %d bytes at %#x", ErrOverrun, offset+i, l.Size, uintptr(p))
	}
	return nil
}

// Stats counts the guards as rounding.
func (g *guarded[P]) Stats() mr.Stats {
	stats, _ := mr.StatsOf(g.upstream)
	return g.amend(stats)
}

func (g *guarded[P]) ResetStats(which mr.Reset) { g.table.ResetStats(which) }

func (g *guarded[P]) Properties() mr.Properties {
	properties := g.properties
	properties.FreeWaits = max(properties.FreeWaits, mr.WaitsForStream)
	properties.ResizeWaits = true
	return properties
}
