package pool

// The paged backing reserves one large range of addresses, a single segment that begins as one gap. To grow, it finds
// the site with the fewest pages to fill, and maps pages there. Each page is a driver handle of its own, so that any
// idle one can be given back or, in remap.go, moved.
//
// A page leaves an address in two steps. Its block first turns stale, with a fence on the work that may still use the
// address. Then unmapAndRelease unmaps the block. A page that gets no new address is unwanted, and unmapAndRelease
// releases it once it is mapped nowhere. Trimming, moving and undoing a failed mapping all go this way, so a driver
// call that fails is simply tried again.

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	// smallestPage is NVIDIA's granularity. AMD's is finer, but the driver's costs go by the number of pages.
	smallestPage = 2 << 20
	// rangeFactor is the range's size over the device's. Holes cost addresses, which are cheap.
	rangeFactor = 8
)

type pages struct {
	*engine
	pager      driver.Pager
	size       int  // of a page
	alias      bool // a page may have two addresses
	base, span int  // the range; span is 0 once it is given back
	segment    blocks.Segment
	release    func() error // lets go of the device's context
	users      []int        // the ordinals of the devices that are granted access

	mapped     []driver.Page            // by address, from the base up to the highest ever used
	stale      mr.FenceQueue[blocks.ID] // blocks to unmap once their work is done
	unmappable []blocks.ID              // stale blocks whose work is done
	staleUses  map[driver.Page]int      // how many stale addresses a page has
	unwanted   []driver.Page            // pages to release; counted as pending
}

// NewPaged makes a pool of device memory that maps pages into one range of addresses as it needs them. When it can
// grow no more, it moves idle pages from holes to where they are needed; live blocks never move.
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
	b := &pages{engine: &p.engine, release: release, staleUses: map[driver.Page]int{}}
	if err = p.init(dev, mr.DeviceMemory, opts); err == nil {
		err = b.reserveRange()
	}
	if err != nil {
		return nil, errors.Join(err, release())
	}
	p.backing = b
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

	least := units.RoundUp(max(min(info.Memory, p.maxSize), 1), p.size)
	for span := units.RoundUp(rangeFactor*info.Memory, p.size); ; span = max(units.RoundUp(span/2, p.size), least) {
		base, err := pager.Reserve(max(span, least), p.size)
		switch {
		case err == nil:
			p.base, p.span = int(base), max(span, least)
			var id blocks.ID
			p.segment, id = p.table.AddSegment(p.base, p.span)
			p.table.Put(id, blocks.Gap)
			return nil
		case errors.Is(err, mr.ErrDeviceLost):
			return err
		case span <= least:
			return fmt.Errorf("%w: paging needs %s of address space, and address space, not memory, ran out: %s",
				mr.ErrUnsupported, units.Format(least), err.Error())
		}
	}
}

func (p *pages) grow(r request) (blocks.ID, error) { return p.fill(&r, false) }

func (p *pages) reclaimAndGrow(r request) (blocks.ID, error) { return p.fill(&r, true) }

var errNoAddresses = fmt.Errorf("%w: the pool's address space has no hole that large", mr.ErrOutOfMemory)

// fill holds a site for r and maps pages into its gaps: new ones as far as there is room, and then moved ones.
func (p *pages) fill(r *request, move bool) (blocks.ID, error) {
	room, err := p.roomFor(r, move)
	if err != nil {
		return 0, err
	}
	cache := p.cacheOf(r.stream)
	q := r.search(func(o blocks.Owner) bool { return o == blocks.Gap || p.usableWithoutWait(o, cache) })
	q.Page = p.size
	site := p.table.BestSite(blocks.Site{}, p.table.Gaps(), &q)
	if site.First == 0 {
		return 0, errNoAddresses
	}
	need := site.Unmapped / p.size
	if !move && need > room {
		return 0, errFull
	}

	pieces := p.table.Claim(nil, site, &q)
	var donors []blocks.ID
	movable := 0
	if move {
		donors, movable = p.movableBlocks(r.stream)
	}
	var supply []driver.Page
	if err = errFull; need <= room+movable {
		supply, err = p.createPages(min(need, room))
	}
	if len(supply)+movable >= need && (err == nil || errors.Is(err, mr.ErrOutOfMemory)) {
		if len(supply) < need && len(supply)+movable-need <= fewSparePages {
			p.startTightPacking()
		}
		supply, err = p.evict(supply, need, donors, r.stream)
	}
	return p.mapOrUndo(pieces, supply, err)
}

// mapOrUndo maps a supply of pages into a claimed site, and returns the site as one held block. If err is set or the
// mapping fails, it gives the pieces back to their owners and releases the pages.
func (p *pages) mapOrUndo(pieces []blocks.Piece, supply []driver.Page, err error) (blocks.ID, error) {
	if err == nil {
		pieces, err = p.mapInto(pieces, supply)
	}
	if err != nil {
		p.table.Unclaim(pieces)
		p.releaseLater(supply)
		_ = p.unmapAndRelease() // what it cannot undo now, it tries again next time
		return 0, err
	}
	return p.table.Fuse(pieces), nil
}

// roomFor returns how many pages the pool may add, or an error if there is no point in looking for a site.
func (p *pages) roomFor(r *request, move bool) (int, error) {
	if err := p.ready(); err != nil {
		return 0, err
	}
	if err := p.unmapAndRelease(); errors.Is(err, mr.ErrDeviceLost) { // Trim reports other failures
		return 0, err
	}
	room, err := p.room()
	switch {
	case err != nil:
		return 0, err
	case r.size-p.cached() > room || !move && room < p.size:
		return 0, errFull
	case r.size > p.dev.Info().Memory:
		return 0, p.dev.Refusal(r.size, nil)
	}
	return room / p.size, nil
}

// createPages returns count new pages, or as many as it could get and the error that stopped it.
func (p *pages) createPages(count int) (supply []driver.Page, err error) {
	for range count {
		page, err := p.pager.NewPage(p.size, p.opts.Shareable)
		if errors.Is(err, mr.ErrOutOfMemory) {
			err = p.dev.Refusal(p.size, err)
		}
		if err != nil {
			return supply, err
		}
		supply = append(supply, page)
		p.stats.Reserved.Add(p.size)
		p.stats.Segments.Add(1)
	}
	return supply, nil
}

// mapInto maps pages into the gaps among pieces. If that fails, what it has mapped turns stale, and it returns the
// pieces that are left to give back.
func (p *pages) mapInto(pieces []blocks.Piece, supply []driver.Page) ([]blocks.Piece, error) {
	for i, piece := range pieces {
		if piece.Owner != blocks.Gap {
			continue
		}
		b := p.table.At(piece.ID)
		var end int
		err := p.dev.Housekeep(func() (err error) {
			end, err = p.mapRun(b.Addr, supply[:b.Size/p.size])
			return err
		})
		if supply = supply[b.Size/p.size:]; err == nil {
			continue
		}
		left := slices.Clone(pieces[i+1:])
		if end == b.Addr {
			left = append(left, piece)
		} else {
			p.makeStale(p.table.Cut(piece.ID, b.Addr, end, blocks.Gap), mr.Fence{})
		}
		for _, earlier := range pieces[:i] {
			if earlier.Owner == blocks.Gap {
				p.makeStale(earlier.ID, mr.Fence{})
			} else {
				left = append(left, earlier)
			}
		}
		return left, err
	}
	return pieces, nil
}

// mapRun maps pages side by side, grants access to them with one call, and returns how far it mapped.
func (p *pages) mapRun(start int, run []driver.Page) (end int, err error) {
	first := (start - p.base) / p.size
	p.mapped = append(p.mapped, make([]driver.Page, max(first+len(run)-len(p.mapped), 0))...)
	end = start
	for i, page := range run {
		p.stats.MapCalls++
		if err := p.pager.Map(driver.Addr(end), p.size, page); err != nil {
			return end, err
		}
		p.mapped[first+i], end = page, end+p.size
	}
	return end, p.pager.Grant(driver.Addr(start), end-start, p.users...)
}

// pagesUnder returns the pages that a range of mapped addresses touches.
func (p *pages) pagesUnder(addr, size int) []driver.Page {
	return p.mapped[(addr-p.base)/p.size : (addr-p.base+size+p.size-1)/p.size]
}

func (p *pages) segments() []blocks.Segment {
	if p.span == 0 {
		return nil
	}
	return []blocks.Segment{p.segment}
}

func (p *pages) mappings(addr, size int) (mappings []mr.Mapping, err error) {
	if !p.opts.Shareable {
		return nil, fmt.Errorf("%w: the paged pool was made without the option Shareable", mr.ErrUnsupported)
	}
	for i, page := range p.pagesUnder(addr, size) {
		start := driver.Addr(addr&^(p.size-1) + i*p.size)
		mappings = append(mappings, mr.Mapping{Addr: start, Size: p.size, Page: page})
	}
	return mappings, nil
}

func (p *pages) pageSize() int     { return p.size }
func (p *pages) shrinkWaits() bool { return false }

func (p *pages) grantPeer(peer *mr.Device) error {
	if peer == nil || peer.Backend() != p.dev.Backend() {
		return fmt.Errorf("%w: %v cannot reach memory of %v", mr.ErrWrongDevice, peer, p.dev)
	}
	if slices.Contains(p.users, peer.Info().Ordinal) {
		return nil
	}
	users := append(slices.Clip(p.users), peer.Info().Ordinal)
	for _, run := range p.describeSegments() {
		if err := p.pager.Grant(run.Addr, run.Size, users...); err != nil {
			return err
		}
	}
	p.users = users
	return nil
}
