package pool

// A wake maps new pieces under the blocks that are left, and nowhere else: the free blocks in between become gaps. So
// it needs no more than the pages that are in use, however large the pool once was. Pieces end where the old ones did,
// so the pool can move and trim as much as before.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	// Each run of pages costs five driver calls by the next sleep. So a wake that has the room maps the smallest holes
	// too, until it has no more than fewRuns, or they add 1/holeShare to what it needs.
	fewRuns, holeShare = 256, 2
)

// Wake gives the blocks of a sleeping pool memory again, at the same addresses, and restores their contents. Pointers,
// buffers and graphs then work as before, and the backup is freed. Like [mr.AllocateContext], it waits for memory that
// others can give back, until ctx ends.
//
// It is all or nothing. If it fails, the pool is still asleep, its backup is whole, and it holds no device memory.
// Wake is repeatable.
func (p *Pool[P]) Wake(ctx context.Context) error {
	// The pressure callbacks and the wait run outside the turn, since they may put other pools to sleep.
	for tries := 1; ; {
		err := p.inTurn(ctx, func(paged *pages) error { return paged.wake(ctx) })
		refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
		switch {
		case !ok:
			return err
		case tries < maxTries && p.relievePressure(refusal.Requested):
			tries++
			continue
		case refusal.Wait == nil:
			return err
		}
		if err := refusal.Wait(ctx); err != nil {
			return fmt.Errorf("waiting for %s to wake the pool: %w", units.Format(refusal.Requested), err)
		}
	}
}

func (p *pages) wake(ctx context.Context) error {
	if !p.sleep.isAsleep() {
		if p.backup.freed != nil {
			return nil
		}
		return p.freeBackup(ctx) // if that has failed before
	}
	if !p.noPieces { // a sleep has failed, and could not tell that its copies were done
		return p.resume()
	}
	if err := p.unmapAll(); err != nil { // what an earlier failure has left
		return err
	}
	var plan wakePlan
	r := new(request)
	lacking := func() int {
		plan = p.planWake()
		r.want = plan.size
		return plan.size
	}
	return p.mapWithRetries(r, lacking, func() error {
		generous := plan.withFewRuns(min(p.roomAhead(), plan.size+plan.size/holeShare))
		err := p.carryOut(ctx, generous)
		if errors.Is(err, mr.ErrOutOfMemory) && generous.size > plan.size {
			err = p.carryOut(ctx, p.planWake()) // afresh, since blocks may have been freed, and their addresses gone
		}
		return err
	})
}

// A wakePlan says which pages a wake maps.
type wakePlan struct {
	runs      []addressRun      // in the pool's range, in address order
	holes     []int             // the indexes of the runs that only free blocks part from the one before
	growables map[*growable]int // the bytes of each that needs any
	size      int
}

func (p *pages) planWake() wakePlan {
	_ = p.collectPending(everyCache) // a block whose fence fails only takes memory
	plan := wakePlan{growables: map[*growable]int{}}
	afterGap := true
	for id := range p.table.Blocks(p.segment) {
		b := p.table.At(id)
		if afterGap = afterGap || b.Owner == blocks.Gap; b.Owner != blocks.Live && b.Owner != blocks.Held {
			continue
		}
		addr, end := b.Addr&^(p.size-1), units.RoundUp(b.End(), p.size)
		if last := len(plan.runs) - 1; last >= 0 && addr <= plan.runs[last].end {
			plan.size, plan.runs[last].end = plan.size+end-plan.runs[last].end, end
		} else {
			if !afterGap {
				plan.holes = append(plan.holes, len(plan.runs))
			}
			plan.size, plan.runs = plan.size+end-addr, append(plan.runs, addressRun{addr: addr, end: end})
		}
		afterGap = false
	}
	for span := range p.growables.all.All() {
		g := span.Value
		g.needs()
		if size := units.RoundUp(max(g.allocated(), g.heldTo), p.size); size > 0 {
			plan.growables[g], plan.size = size, plan.size+size
		}
	}
	return plan
}

// withFewRuns returns the plan with its smallest holes filled, as far as the room allows.
func (plan wakePlan) withFewRuns(room int) wakePlan {
	sizeOf := func(hole int) int { return plan.runs[hole].addr - plan.runs[hole-1].end }
	bySize := func(a, b int) int { return cmp.Compare(sizeOf(a), sizeOf(b)) }
	filled := map[int]bool{}
	for _, hole := range slices.SortedStableFunc(slices.Values(plan.holes), bySize) {
		if len(plan.runs)-len(filled) <= fewRuns || plan.size+sizeOf(hole) > room {
			break
		}
		filled[hole], plan.size = true, plan.size+sizeOf(hole)
	}
	var runs []addressRun
	for i, run := range plan.runs {
		if filled[i] {
			runs[len(runs)-1].end = run.end
		} else {
			runs = append(runs, run)
		}
	}
	plan.runs, plan.holes = runs, nil
	return plan
}

// carryOut maps the pages of a plan, restores their contents and resumes, or else gives all of them back.
func (p *pages) carryOut(ctx context.Context, plan wakePlan) error {
	mapped, err := p.mapPlan(ctx, plan)
	if err == nil {
		err = p.restoreContents(ctx, mapped)
	}
	if err != nil {
		released := p.stats.Reserved.Removed
		failure := p.unmapAll()
		if p.countAsFree(err, released); failure != nil {
			// Only the text of a refusal is kept: with memory left over, this is no failure to try again at once.
			return fmt.Errorf("%s; giving the memory back failed too: %w", err.Error(), failure)
		}
		return err
	}
	p.makeGapsOutside(plan.runs)
	for g, size := range plan.growables {
		p.setMapped(g, size)
		p.listRoomy(g) // it may have shrunk meanwhile
	}
	p.noPieces, p.oldPieces = false, spans.Map[struct{}]{}
	return p.resume()
}

// mapPlan returns the runs that it has mapped, those of growable blocks too.
func (p *pages) mapPlan(ctx context.Context, plan wakePlan) ([]addressRun, error) {
	for _, run := range plan.runs {
		var sizes []int
		for old := range p.oldPieces.Within(run.addr, run.end) {
			sizes = append(sizes, old.Hi-old.Lo)
		}
		if err := cmp.Or(p.mapNew(run.addr, sizes), ctx.Err()); err != nil {
			return nil, err
		}
	}
	mapped := slices.Clone(plan.runs)
	for g, size := range plan.growables {
		sizes, _ := p.growablePieces(0, size, size)
		if err := cmp.Or(p.mapNew(g.base, sizes), ctx.Err()); err != nil {
			return nil, err
		}
		mapped = append(mapped, addressRun{addr: g.base, end: g.base + size})
	}
	return mapped, nil
}

// makeGapsOutside turns into gaps the parts of free blocks that lie outside some runs.
func (p *pages) makeGapsOutside(runs []addressRun) {
	var unmapped spans.Set
	for id := range p.table.Blocks(p.segment) {
		if b := p.table.At(id); b.Owner.Free() {
			unmapped.Add(b.Addr, b.End())
		}
	}
	for _, run := range runs {
		unmapped.Delete(run.addr, run.end)
	}
	for hole := range unmapped.All() {
		for addr := hole.Lo; addr < hole.Hi; {
			id := p.table.BlockAt(addr)
			b := *p.table.At(id)
			end := min(b.End(), hole.Hi)
			p.table.Put(p.table.Cut(id, addr, end, b.Owner), blocks.Gap)
			addr = end
		}
	}
}
