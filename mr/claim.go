package mr

// An arena, a scope and a private pool end many blocks at once. If they did that behind the backs of the layers above
// them, a limit would never be refunded and a buffer would go on using memory that is someone else's. So whoever keeps
// a record of a block claims it with the nearest owner below, and the owner ends the block by asking its claimant to
// free it in the ordinary way, through every layer in between.
//
// A block has one claimant, the topmost: each layer claims on the way up, and replaces the claim of the layer below.
// An owner that is built on another owner claims its own blocks or chunks there, so an ending travels up any stack.
// An owner never takes back a claimed block that has not been freed: a graph may still hold it.

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr/driver"
)

// An Owner is a resource that can end its blocks itself. It also says so in its [Properties].
// A [BlockTable] does most of the work.
type Owner interface {
	// Claim records who must be asked to free the live block that holds c.Addr. The error matches [ErrClosed] if the
	// block has ended already. It is called only if the resource's properties say that it is owned.
	Claim(c Claim) error
}

// A Claim is the request of a buffer or a layer to carry out the free of a block that its [Owner] ends.
type Claim struct {
	Addr     driver.Addr
	ticket   uint64
	claimant claimant // nil only to ask whether the block has ended
}

type claimant interface {
	// end frees the block behind the work on s, which may be nil or of another device, and behind its own uses.
	end(s *Stream) error
}

type claimantFunc func(*Stream) error

func (f claimantFunc) end(s *Stream) error { return f(s) }

// bufferClaims are the buffers that lie in one block, which a resource that is no owner has handed out in parts.
type bufferClaims []*allocation

func (buffers bufferClaims) end(s *Stream) (err error) {
	for _, a := range buffers {
		err = errors.Join(err, a.end(s))
	}
	return err
}

// succeed returns the claimant of a block after a new claim. That replaces a layer's claim, but no live buffer's.
func succeed(old, claim claimant) claimant {
	others, _ := old.(bufferClaims)
	if a, ok := old.(*allocation); ok {
		others = bufferClaims{a}
	}
	a, isBuffer := claim.(*allocation)
	if others == nil || !isBuffer {
		return claim
	}
	freed := func(other *allocation) bool { return other.freed.Load() }
	return append(slices.DeleteFunc(slices.Clone(others), freed), a)
}

// A Ticket is the right to claim a block that is about to be allocated. It is taken first so that, if another goroutine
// ends the block at once, the claim fails and does not fall on the next block at that address.
// The zero Ticket, which a resource with no owner gives, claims nothing.
type Ticket[P Pointer] struct {
	upstream MemoryResource[P]
	number   uint64
}

var lastTicket atomic.Uint64

// TicketFor returns a ticket for the next block that the caller allocates from upstream.
func TicketFor[P Pointer](upstream MemoryResource[P]) Ticket[P] {
	return ticketFor(upstream, PropertiesOf(upstream))
}

func ticketFor[P Pointer](upstream MemoryResource[P], properties Properties) Ticket[P] {
	if !properties.Owned() {
		return Ticket[P]{}
	}
	return Ticket[P]{upstream, lastTicket.Add(1)}
}

// Claim has an owner that ends the block at p do so by calling layer.Deallocate, behind the work on s too.
// If it fails, the block has ended already, or cannot be told from one that has and goes at the next ending. The caller
// forgets it, without a free, and returns the error.
func (t Ticket[P]) Claim(layer MemoryResource[P], p P, l Layout, s *Stream) error {
	if t.upstream == nil || l.Empty() {
		return nil
	}
	var ending atomic.Bool
	return t.ClaimWith(p, func(owners *Stream) error {
		if ending.Swap(true) { // on another goroutine
			return nil
		}
		defer ending.Store(false)
		block, live := Lookup(layer, p)
		if !live && CanLookup(layer) { // a layer in between has put its free off
			return nil
		}
		l := l
		if _, resizes := layer.(Resizer[P]); resizes && live && block.Ptr == p {
			l.Size = block.Layout.Size
		}
		on, err := (&Uses{addr: driver.Addr(p)}).EndStream(DeviceOf(layer), p.Kind(), s, owners)
		if err != nil {
			return err
		}
		return layer.Deallocate(p, l, on)
	})
}

// ClaimWith is [Ticket.Claim] with a function to call, which is given the owner's stream. That may be nil or of another
// device. If the function does not free the block, it stays live.
func (t Ticket[P]) ClaimWith(p P, end func(*Stream) error) error {
	owner, err := t.ownerOf(p)
	if err != nil {
		return err
	}
	return t.claimFrom(owner, p, claimantFunc(end))
}

// ownerOf returns the nearest owner on the path that a block came by, or the zero Link.
//
// A junction finds that path by the address, so it goes astray once the block has ended, and another branch may even
// have handed out the address again. So every owner below a junction is asked whether it has ended the block.
func (t Ticket[P]) ownerOf(p P) (owner Link, err error) {
	if t.upstream == nil || p == 0 {
		return Link{}, nil
	}
	var junction Link
	LinkTo(t.upstream).follow(driver.Addr(p), func(l Link) bool {
		_, found := l.layer.(Owner)
		if found && l.properties().Owned() {
			owner = l
		} else if _, branches := l.layer.(Junction); branches && junction.layer == nil {
			junction = l
		}
		return !found
	})
	junction.walk(func(l Link) bool {
		_, found := l.layer.(Owner)
		if found && err == nil && l.properties().Owned() {
			err = t.claimFrom(l, p, nil)
		}
		return !found
	})
	return owner, err
}

func (t Ticket[P]) claimFrom(owner Link, p P, c claimant) error {
	if owner.layer == nil {
		return nil
	}
	return owner.layer.(Owner).Claim(Claim{driver.Addr(p), t.number, c})
}

// EndStream is [Uses.FreeStream] for a block that its owner ends. The free then follows both the stream that the block
// was allocated on and the owner's stream, and goes on the owner's if that can free such memory.
func (u *Uses) EndStream(dev *Device, kind Kind, allocatedOn, owners *Stream) (*Stream, error) {
	on, also := endOrder(dev, kind, allocatedOn, owners)
	if err := u.addHome(also); err != nil {
		return nil, err
	}
	return u.FreeStream(dev, on)
}

// endOrder returns the stream on which an owner frees a block, and the other that the free must follow, or nil.
func endOrder(dev *Device, kind Kind, allocatedOn, owners *Stream) (on, also *Stream) {
	switch {
	case owners == nil && allocatedOn.Volatile() && allocatedOn.Closed(): // nothing can be freed on it any more
		return nil, allocatedOn
	case owners == allocatedOn:
		return owners, nil
	case owners == nil || dev.Accepts(kind, owners) != nil:
		return allocatedOn, owners
	}
	return owners, allocatedOn
}

// addHome is Add for the stream that a block was allocated on, which may be a volatile one that has been closed since.
func (u *Uses) addHome(s *Stream) error {
	if s.Volatile() && s.Closed() {
		u.AddFence(s.line.latest())
		return nil
	}
	return u.Add(s)
}

var errEndedEarly = fmt.Errorf("the block is %w: its owner ended it while it was being allocated", ErrClosed)

// endedBlocks sums up, in constant space, the blocks that were ended while somebody may have been about to claim them.
type endedBlocks struct {
	ticket uint64      // the highest of theirs
	lo, hi driver.Addr // the least range that holds them all
}

func (e *endedBlocks) add(addr driver.Addr, size int, ticket uint64) {
	if e.hi == 0 {
		e.lo = addr
	}
	e.ticket, e.lo, e.hi = max(e.ticket, ticket), min(e.lo, addr), max(e.hi, addr+driver.Addr(size))
}

// mayInclude errs towards true, which fails an allocation, since the other error would give one block two users.
func (e *endedBlocks) mayInclude(c Claim) bool {
	return c.ticket <= e.ticket && e.lo <= c.Addr && c.Addr < e.hi
}

// Claim does the work of an [Owner].
func (t *BlockTable[P, Note]) Claim(c Claim) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch slot := t.holding(P(c.Addr)); {
	case t.ended.mayInclude(c), c.claimant != nil && slot == nil:
		return errEndedEarly
	case c.claimant != nil:
		slot.claimant = succeed(slot.claimant, c.claimant)
	}
	return nil
}

// End asks the claimant of the live block that holds p to free it behind the work on s. It reports false if the block
// has none, so that the owner must free it; the block can then no longer be claimed.
func (t *BlockTable[P, Note]) End(p P, s *Stream) (handled bool, err error) {
	t.mu.Lock()
	slot := t.holding(p)
	if slot == nil {
		t.mu.Unlock()
		return true, nil
	}
	c := slot.claimant
	if _, isBuffer := c.(*allocation); !isBuffer { // nobody is still about to claim a buffer's block
		t.ended.add(driver.Addr(slot.Ptr), slot.Layout.extent(), slot.ticket)
	}
	t.mu.Unlock()
	if c == nil {
		return false, nil
	}
	return true, c.end(s)
}

// EndAll is [BlockTable.End] for every block. It calls unclaimed, unless that is nil, for those that have no claimant.
// Some blocks may stay live, such as a buffer that an open graph uses. The caller holds no lock, since the claimants
// call its Deallocate.
func (t *BlockTable[P, Note]) EndAll(s *Stream, unclaimed func(P) error) (err error) {
	wanted := func(slot *tableSlot[P, Note]) bool { return slot.claimant != nil || unclaimed != nil }
	for _, b := range t.blocksWhere(wanted) {
		handled, failure := t.End(b.Ptr, s)
		if !handled && unclaimed != nil {
			failure = unclaimed(b.Ptr)
		}
		err = errors.Join(err, failure)
	}
	return err
}

// EndUnclaimed offers each block that has no claimant to end, and forgets those for which that reports true.
// The function runs under the table's lock.
func (t *BlockTable[P, Note]) EndUnclaimed(end func(Block[P], Note, Uses) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var kept []tableSlot[P, Note]
	for i := range t.slots {
		switch slot := &t.slots[i]; {
		case slot.Layout.Empty():
		case slot.claimant != nil || !end(slot.Block, slot.note, slot.copyOfUses()):
			kept = append(kept, *slot)
		default:
			t.ended.add(driver.Addr(slot.Ptr), slot.Layout.extent(), slot.ticket)
			t.blocks.Remove(1)
			t.live.Remove(slot.Layout.Size)
		}
	}
	clear(t.slots)
	t.count, t.classes = 0, 0
	for i := range kept {
		t.insert(&kept[i])
	}
}
