package pool

// The paged backing reserves one large range of addresses, a single segment that begins as one gap. To grow, it claims
// the site with the fewest bytes to fill, and maps pieces there. A piece is one handle of the driver's, a whole number
// of pages: it is what can be given back or moved, and the driver charges less for one large piece than for many
// small ones. So pieces are large while there is much room, and shrink to single pages as the room runs out.

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"sync"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	// smallestPage is NVIDIA's granularity. AMD's is finer, but smaller pieces would only cost more calls.
	smallestPage = 2 << 20
	// rangeFactor is the range's size over the device's. Holes cost addresses, which are cheap. On an integrated
	// device they are not, and other libraries need some too.
	rangeFactor, integratedRangeFactor = 8, 2
	// A growth takes 1/aheadShare of what is reserved, so that growths are few and what the last one wastes is small.
	// It takes no more than room for aheadBlocks requests like its own.
	aheadShare, aheadBlocks = 32, 64
	// A small pool with room to spare takes 1/smallShare, up to smallGrowth.
	smallShare, smallGrowth = 8, 20 << 20
)

type pages struct {
	*engine
	pager      driver.Pager
	size       int  // of a page
	alias      bool // a page may have two addresses
	base, span int  // the range; span is 0 once it is given back
	segment    blocks.Segment
	release    func() error // lets go of the device's context

	handlesScarce bool // the driver may spend a file descriptor on each piece; see few_pieces.go

	mapped     spans.Map[*piece]        // by address, stale mappings too
	stale      mr.FenceQueue[blocks.ID] // the blocks of mappings to undo once their work is done
	unmappable []blocks.ID              // those whose work is done
	strays     []int                    // the addresses of mappings to undo that no block stands for; no work uses them
	unmapping  spans.Set                // addresses that are unmapped, of which the watchers are still being told
	unwanted   []*piece                 // pieces that are mapped nowhere, to release

	growables growables
	residency *mr.Residency // has the range, and those of the growable blocks
	sleeper

	lastAhead  int // the size of the last growth, if it was larger than its request needed
	moveCredit int // how many more pieces may move while the pool has room to grow; see early_moves.go

	// access is read-locked to map, grant or unmap, and locked to add a user. It is taken before the engine's lock.
	access sync.RWMutex
	users  []int // the ordinals of the devices that are granted access
}

// NewPaged makes a pool of device memory that maps pieces into one range of addresses as it needs them. When it can
// grow no more, it moves free pieces from holes to where they are needed; live blocks never move.
//
// The error matches [mr.ErrUnsupported] if the device has no virtual memory, or the process no addresses to spare.
// Calling NewPaged is the way to opt in where [driver.Info.Paging] is [driver.OptIn].
func NewPaged(dev *mr.Device, opts Options) (*Pool[device.Ptr], error) {
	release, err := dev.Retain()
	if err != nil {
		return nil, err
	}
	p := new(Pool[device.Ptr])
	opts.MaxSplitSize = 0
	b := &pages{engine: &p.engine, release: release, residency: dev.NewResidency()}
	b.turn, p.sleep = make(chan struct{}, 1), new(sleepState)
	if err = p.init(dev, mr.DeviceMemory, opts); err == nil {
		err = b.reserveRange()
	}
	if err != nil {
		return nil, errors.Join(err, release())
	}
	p.backing = b
	p.leaveMargin()
	return p.start()
}

// reserveRange reserves the pool's addresses. It halves the range while the driver refuses, down to the pool's cap or
// the device's size.
func (p *pages) reserveRange() error {
	info := p.dev.Info()
	pager, ok := p.dev.Driver().(driver.Pager)
	if !ok || info.Paging == driver.Unsupported {
		return fmt.Errorf("%w: %v has no virtual memory", mr.ErrUnsupported, p.dev)
	}
	granularity, err := pager.Granularity()
	if err != nil {
		return err
	}
	p.pager, p.size, p.alias, p.users = pager, max(granularity, smallestPage), info.PagesAlias, []int{info.Ordinal}
	p.handlesScarce = info.Paging == driver.OptIn || !info.PagesAlias

	if p.maxSize < p.size {
		return fmt.Errorf("%w: a paged pool needs a MaxSize of at least one page, %s, not %s; use a pool over chunks",
			mr.ErrUnsupported, units.Format(p.size), units.Format(p.maxSize))
	}

	least := units.RoundUp(max(min(info.Memory, p.maxSize), 1), p.size)
	factor := rangeFactor
	if info.Integrated {
		factor = integratedRangeFactor
	}
	for span := units.RoundUp(factor*info.Memory, p.size); ; span = max(units.RoundUp(span/2, p.size), least) {
		base, err := pager.Reserve(max(span, least), p.size)
		switch {
		case err == nil:
			p.base, p.span = int(base), max(span, least)
			var id blocks.ID
			p.segment, id = p.table.AddSegment(p.base, p.span)
			p.table.Put(id, blocks.Gap)
			p.residency.Add(base, p.span)
			sleepStates.Store(p.residency, p.sleep)
			return nil
		case errors.Is(err, mr.ErrDeviceLost):
			return err
		case span <= least:
			return fmt.Errorf("%w: paging needs %s of address space, and address space, not memory, ran out: %s",
				mr.ErrUnsupported, units.Format(least), err.Error())
		}
	}
}

var errNoAddresses = fmt.Errorf("%w: the pool's address space has no hole that large", mr.ErrOutOfMemory)

func (p *pages) tidy(r *request) error {
	p.payWithSpare(r.size)
	if err := p.unmapAndRelease(context.Background(), false); errors.Is(err, mr.ErrDeviceLost) {
		return err
	}
	return nil // Trim reports other failures
}

// wholeRoom is room in whole pages.
func (p *pages) wholeRoom(withMargin bool) int { return p.room(withMargin) &^ (p.size - 1) }

// searchFor returns a search for sites of gaps, and of free blocks that r can use at once.
func (p *pages) searchFor(r *request) *blocks.Search {
	cache := p.cacheOf(r.stream)
	q := r.search(func(o blocks.Owner) bool { return o == blocks.Gap || p.usableWithoutWait(o, cache) })
	q.Page, q.Below = p.size, p.apartFrom()
	return &q
}

func (p *pages) grow(r *request) (blocks.ID, error) {
	room := p.wholeRoom(false)
	if room == 0 || r.size-p.cached() > room {
		return 0, errFull
	}
	q := p.searchFor(r)
	site := p.table.BestSite(blocks.Site{}, p.table.Gaps(), q)
	if kept := r.size - site.Unmapped; p.contention > 0 && kept > 0 && kept < r.size/aheadBlocks {
		// So small a free block is of more use to the other streams, which would miss it during the growth.
		q.Usable = func(o blocks.Owner) bool { return o == blocks.Gap }
		site = p.table.BestSite(blocks.Site{}, p.table.Gaps(), q)
	}
	if site.Unmapped > room {
		return 0, errFull
	}
	g := p.claim(r, site, q)
	if g == nil {
		return 0, errNoAddresses
	}
	p.growables.heapNeedsIdle = p.growables.tookIdle
	if !p.planEarlyMoves(g, site.Unmapped) {
		p.extend(g, p.ahead(r, site.Unmapped))
		p.supply(g, nil, 0)
	}
	return p.populate(g)
}

// preferredSize returns the size of a growth for r, unless r lacks more than that.
func (p *pages) preferredSize(r *request) int {
	reserved := p.stats.Reserved.Current
	size := max(reserved/aheadShare, min(reserved/smallShare, smallGrowth, p.room(false)/pieceShare))
	if p.needsFewPieces() {
		return min(max(size, reserved/fewPiecesShare), p.roomAhead()) &^ (p.size - 1)
	}
	size = min(size, p.roomAhead())
	// A lone small block must not keep a large piece from a trim. A run of them doubles its growths.
	return min(size, max(aheadBlocks*min(r.size, size), 2*p.lastAhead)) &^ (p.size - 1)
}

// ahead returns how many bytes to map beyond the need bytes that r lacks.
func (p *pages) ahead(r *request, need int) int {
	size := p.preferredSize(r)
	if p.lastAhead = 0; size <= need {
		return 0
	}
	p.lastAhead = size
	return size - need
}

func (p *pages) reclaimAndGrow(r *request, withMargin bool) (blocks.ID, error) {
	if withMargin && p.stats.Pending > p.active.bytes.pending { // some pieces wait to be released
		if err := p.unmapAndRelease(context.Background(), true); errors.Is(err, mr.ErrDeviceLost) {
			return 0, err
		}
	}
	if short := units.RoundUp(r.size, p.size) + p.size - p.wholeRoom(false); short > 0 && p.surplus > 0 {
		if err := p.releaseSpare(context.Background(), short, true); errors.Is(err, mr.ErrDeviceLost) {
			return 0, err
		}
	}
	id, shortfall, err := p.moveAndGrow(r, withMargin)
	if shortfall > 0 && p.stats.Reserved.Current <= p.maxSize {
		// Idle pieces that fit nowhere can still make room for smaller ones.
		if err := p.shrink(context.Background(), p.stats.Reserved.Current-shortfall); err != nil {
			return 0, err
		}
		id, _, err = p.moveAndGrow(r, withMargin)
	}
	return id, err
}

// moveAndGrow fills a site for r with new pieces as far as there is room outside the margin, and then with moved ones.
// If there are enough free pieces for a site but they do not fit its gaps, it says how much more room would do.
func (p *pages) moveAndGrow(r *request, withMargin bool) (_ blocks.ID, shortfall int, err error) {
	if err := p.ready(); err != nil {
		return 0, 0, err
	}
	if id := p.takeFitOrRun(r); id != 0 {
		return id, 0, nil
	}
	room, q := p.wholeRoom(withMargin), p.searchFor(r)
	if r.size-p.cached() > room {
		return 0, 0, errFull
	}
	err = errNoAddresses
	for site := range p.sitesFor(q) {
		g := p.claim(r, site, q)
		if g == nil {
			continue
		}
		donors := p.donorsFor(r, site.Unmapped)
		if len(donors) == 0 {
			p.extendInMargin(g, site.Unmapped, room)
		}
		left := totalSize(donors) + room - site.Unmapped
		if p.supply(g, donors, site.Unmapped-p.wholeRoom(false)); g.created <= room {
			if g.created < site.Unmapped && left <= fewSparePages*p.size {
				p.startTightPacking()
			}
			id, err := p.populate(g)
			return id, 0, err
		}
		p.table.Unclaim(g.parts)
		if err = errFull; left >= 0 && shortfall == 0 {
			shortfall = site.Unmapped - room
		}
	}
	return 0, shortfall, err
}

// sitesFor yields the places to try when the pool is full: the one that takes the fewest moves, the one that makes the
// most of pieces that cannot move, and the one in the largest gap, where a large piece has room to jut out.
func (p *pages) sitesFor(q *blocks.Search) iter.Seq[blocks.Site] {
	thrifty := *q
	thrifty.Movable = p.wholePieces
	return func(yield func(blocks.Site) bool) {
		_ = yield(p.table.BestSite(blocks.Site{}, p.table.Gaps(), q)) &&
			yield(p.table.BestSite(blocks.Site{}, p.table.Gaps(), &thrifty)) &&
			yield(p.table.SiteInLargestGap(q))
	}
}

func (p *pages) segments() []blocks.Segment {
	if p.span == 0 {
		return nil
	}
	return []blocks.Segment{p.segment}
}

func (p *pages) stop()             {}
func (p *pages) pageSize() int     { return p.size }
func (p *pages) shrinkWaits() bool { return false }
