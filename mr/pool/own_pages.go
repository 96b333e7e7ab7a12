package pool

// A growable block and a wake need memory at addresses that are settled already, so there is no site to search for, and
// no block of the table stands for a mapping that is being made or undone. They take new pieces only, and the pool
// makes room for those by giving back idle ones.

import (
	"cmp"
	"context"
	"errors"

	"github.com/gpumr/gpumr/mr"
)

// mapWithRetries calls mapPieces once there is room for the bytes that lacking returns. If there is none, it tries what
// findWithRetries does, and then returns r's refusal.
func (p *pages) mapWithRetries(r *request, lacking func() int, mapPieces func() error) error {
	r.reach = everyCache
	for try := 1; ; try++ {
		r.size = lacking()
		err := p.makeRoom(r)
		if err == nil {
			err = mapPieces()
		}
		if !errors.Is(err, mr.ErrOutOfMemory) {
			return err
		}
		// The driver may have refused what the pool took to be free. It then knows better, and may yet make room.
		r.growthFailed = true
		misjudged := try == 1 && !errors.Is(err, errFull)
		if try == maxTries || !misjudged && !p.findMoreRoom(r, err) {
			return p.refusal(r, err)
		}
	}
}

// makeRoom gives back idle memory until r's size is within the soft limit and outside the device's margin, as far as
// it can. It returns errFull if even the margin is too little.
func (p *pages) makeRoom(r *request) error {
	if err := p.askFreeMemory(r.size); err != nil {
		return err
	}
	if short := r.size - p.roomAhead(); short > 0 && p.stats.Reserved.Current > p.table.Bytes.Current {
		r.fenceErr = p.collect(nil, everyCache)
		before := p.stats.Reserved.Current
		short = max(short, r.size-(p.maxSize-before)) // the cap may have been lowered
		if err := p.shrink(context.Background(), max(before-short, 0)); err != nil {
			return err
		}
		if p.stats.Reserved.Current < before {
			p.stats.Retries++
		}
	}
	if err := p.spareMargin(r, r.size); err != nil {
		return err
	}
	if r.size > p.wholeRoom(true) {
		return errFull
	}
	return nil
}

// mapNew makes pieces of the given sizes, and maps them side by side from addr. If that fails, it takes them away
// again.
func (p *pages) mapNew(addr int, sizes []int) error {
	g := new(growth)
	for _, size := range sizes {
		g.slots, g.created = append(g.slots, slot{addr: addr + g.created, size: size}), g.created+size
	}
	if g.created == 0 {
		return nil
	}
	end := addr + g.created
	defer p.beginCall(0, 0)()
	pieces, err := p.createPieces(g)
	if err == nil {
		err = p.awaitUnmapped(addr, end)
	}
	if err == nil {
		_, err = p.mapRun(addr, end, pieces)
	}
	if err == nil {
		return nil
	}
	released := p.stats.Reserved.Removed
	p.discard(addr, end)
	for _, unwanted := range pieces {
		if !unwanted.unwanted {
			p.releaseLater(unwanted)
		}
	}
	_ = p.unmapAndRelease(context.Background(), false) // what it cannot undo now, it tries again next time
	p.countAsFree(err, released)
	return err
}

// discard has the pieces within a range, which no work uses, unmapped and released by the next unmapAndRelease.
func (p *pages) discard(addr, end int) {
	for m := range p.mapped.Within(addr, end) {
		if !m.Value.unwanted {
			p.releaseLater(m.Value)
			p.strays = append(p.strays, m.Lo)
		}
	}
}

// anyMapped reports whether any address of a range is mapped, or has been until just now.
func (p *pages) anyMapped(addr, end int) bool {
	for range p.mapped.Within(addr, end) {
		return true
	}
	for range p.unmapping.Within(addr, end) {
		return true
	}
	return false
}

// awaitUnmapped sees that the discarded pieces within a range have left it. Another goroutine may be at that.
func (p *pages) awaitUnmapped(addr, end int) error {
	for p.anyMapped(addr, end) {
		err := p.unmapAndRelease(context.Background(), false)
		if !p.anyMapped(addr, end) {
			break
		}
		if err != nil || !p.awaitUpstreamCallFor(context.Background(), upstreamTimeout) {
			return cmp.Or(err, errors.New("the addresses are still being unmapped, by a call that does not return"))
		}
	}
	return nil
}
