package pool

// An ordinary block grows into the free blocks behind it, and in a paged pool into new pieces there too. It never
// insists: if that would take a wait, the device's margin or other pools' memory, the caller had better move it.

import (
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

var (
	errNoRoomBehind = fmt.Errorf("%w: the memory behind the block is not free", mr.ErrUnsupported)
	errExportedSize = fmt.Errorf("%w: a block that has been exported keeps its size", mr.ErrUnsupported)
)

// Resize implements [mr.Resizer]. Call it through [mr.Resize].
func (p *Pool[P]) Resize(c mr.Resizing[P]) error {
	if err := c.CheckAsked(p); err != nil {
		return err
	}
	return p.resize(int(c.Ptr), c.Layout, c.Size, c.Stream, true)
}

// Grow tries to enlarge a live block to size bytes where it lies, for work queued on s from now on. It reports
// whether it did; the block's layout then has the new size. It takes only cached memory. No adaptor above the pool
// learns of it, so it is for blocks that came straight from the pool; [mr.Resize] goes through a stack.
func (p *Pool[P]) Grow(ptr P, l mr.Layout, size int, s *mr.Stream) (bool, error) {
	if err := errors.Join(l.CheckFixed(), mr.Layout{Size: size, Align: l.Align}.Check()); err != nil {
		return false, err
	}
	if size < l.Size {
		return false, fmt.Errorf("%w: a block cannot grow from %d bytes to %d", mr.ErrInvalidLayout, l.Size, size)
	}
	err := p.resize(int(ptr), l, size, s, false)
	if errors.Is(err, errNoRoomBehind) || errors.Is(err, errExportedSize) {
		return false, nil
	}
	return err == nil, err
}

// resize changes the size of a block whose layouts have been checked. It takes the lock.
func (e *engine) resize(addr int, l mr.Layout, size int, s *mr.Stream, mayMap bool) error {
	grows, err := size >= l.Size, e.dev.Accepts(e.kind, s)
	if grows {
		err = e.checkStream(s)
	}
	if err != nil {
		return err
	}
	r := e.newRequest(mr.Layout{Size: max(size, 1), Align: l.Align}, s)

	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.ready(); err != nil && grows {
		return err
	}
	id, g, err := e.find(addr, l)
	switch {
	case err != nil:
		return err
	case g != nil && grows:
		return e.pagedBacking().growGrowable(g, size, s)
	case g != nil:
		return e.pagedBacking().shrinkGrowable(g, size, s)
	case size == l.Size:
		return nil
	}
	resize := func(note blockNote, exports mr.Uses) (_ blockNote, err error) {
		switch {
		case !exports.Empty():
			err = errExportedSize
		case grows:
			err = e.growBlock(id, &r, mayMap)
		default:
			err = e.shrinkBlock(id, &r)
		}
		if err == nil {
			e.detector.Resized(driver.Addr(addr), l.Size, r.want, s)
		}
		return note, err
	}
	if e.table.At(id).Tag&tagRecorded == 0 {
		_, err = resize(blockNote{}, mr.Uses{})
		return err
	}
	return e.records.Resize(resizing(addr, l, size), resize)
}

func resizing(addr int, l mr.Layout, size int) mr.Resizing[address] {
	return mr.Resizing[address]{Block: mr.Block[address]{Ptr: address(addr), Layout: l}, Size: size}
}

// growBlock enlarges a live block to r's size.
func (e *engine) growBlock(id blocks.ID, r *request, mayMap bool) error {
	b := *e.table.At(id)
	if b.Tag&tagShrunk != 0 {
		return errNoRoomBehind
	}
	lacking := b.Addr + r.size - b.End()
	if lacking <= 0 {
		e.reshape(id, r.want, func() {})
		return nil
	}
	if r.size > maxBlock || e.opts.MaxSplitSize > 0 && r.size >= e.opts.MaxSplitSize {
		return errNoRoomBehind
	}
	more := request{want: lacking, size: lacking, align: blocks.Unit, stream: r.stream, reach: r.reach}
	behind := e.takeBehind(id, &more)
	if p := e.pagedBacking(); behind == 0 && p != nil && mayMap {
		var err error
		if behind, err = p.mapBehind(b.Addr, &more); err != nil {
			return err
		}
	}
	if behind == 0 {
		return errNoRoomBehind
	}
	if e.table.Find(b.Addr) != id { // its user has freed it while the lock was released
		e.putInCache(behind, e.cacheOf(r.stream))
		return mr.Block[address]{}.CheckFree(address(b.Addr), layoutOf(&b))
	}
	e.cacheOf(r.stream).allocated = true
	e.reshape(id, r.want, func() { e.table.Join(id) })
	return nil
}

// takeBehind holds the free blocks just behind a block, if r can use them at once and they are enough.
func (e *engine) takeBehind(id blocks.ID, r *request) blocks.ID {
	cache, b := e.cacheOf(r.stream), e.table.At(id)
	q := r.search(func(o blocks.Owner) bool { return e.usableWithoutWait(o, cache) })
	site := e.table.SiteFrom(b.Right, b.End(), &q)
	if site.First == 0 {
		return 0
	}
	return e.table.Fuse(e.table.Claim(nil, site, &q))
}

// mapBehind is takeBehind where new pieces are needed too. It returns 0 and no error if there is no room for them.
func (p *pages) mapBehind(addr int, r *request) (blocks.ID, error) {
	siteBehind := func() (blocks.Site, *blocks.Search) {
		b, q := p.table.At(p.table.Find(addr)), p.searchFor(r)
		return p.table.SiteFrom(b.Right, b.End(), q), q
	}
	if site, _ := siteBehind(); site.First == 0 {
		return 0, nil
	}
	if err := errors.Join(p.askFreeMemory(max(r.size, p.preferredSize(r))), p.ready()); err != nil {
		return 0, err
	}
	site, q := siteBehind()
	if site.First == 0 || site.Unmapped > p.roomAhead() {
		return 0, nil
	}
	g := p.claim(r, site, q)
	p.extend(g, p.ahead(r, site.Unmapped))
	p.supply(g, nil, 0)
	id, err := p.populate(g)
	if errors.Is(err, mr.ErrOutOfMemory) {
		return 0, nil
	}
	return id, err
}

// shrinkBlock frees on r's stream what a live block has beyond r's size.
func (e *engine) shrinkBlock(id blocks.ID, r *request) (err error) {
	if !e.reusesAtOnce && r.stream != nil && r.want < r.size {
		e.table.At(id).Tag |= tagShrunk
	}
	b := *e.table.At(id)
	if r.size >= b.Size {
		e.reshape(id, r.want, func() {})
		return nil
	}
	var rest blocks.ID
	e.reshape(id, r.want, func() { rest = e.table.Split(id, b.Addr+r.size) })
	if err = e.freeBehind(rest, r.stream, mr.Uses{}, false); err != nil {
		e.reshape(id, b.Want, func() { e.table.Join(id) })
	}
	return err
}

// reshape has change alter a live block, which is held meanwhile, and gives it a new requested size. The figures count
// only the difference.
func (e *engine) reshape(id blocks.ID, want int, change func()) {
	before, counts := *e.table.At(id), e.table.Counts
	e.table.Hold(id)
	change()
	e.table.Publish(id, want, before.Tag)
	e.table.Counts = counts
	e.table.Adjust(0, e.table.At(id).Size-before.Size, want-before.Want)
}
