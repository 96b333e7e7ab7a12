package adapt

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
)

// A Scope is a resource that remembers its live blocks and buffers, so that [Scope.End] can free them all. Deferring
// that call covers errors, cancellation and panics. It is an [mr.Owner], and can stand anywhere in a stack.
type Scope[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	stream   *mr.Stream
	below    mr.Properties
	ended    atomic.Bool
	blocks   mr.BlockTable[P, *mr.Stream] // each with the stream that it was allocated on
}

// NewScope returns a scope for work on s. With a nil stream, End frees each block on the stream that it came from.
func NewScope[P mr.Pointer](r mr.MemoryResource[P], s *mr.Stream) *Scope[P] {
	return &Scope[P]{upstream: orMissing(r), stream: s, below: mr.PropertiesOf(r)}
}

var errScopeEnded = fmt.Errorf("the scope is %w: it has ended, and freed its blocks", mr.ErrClosed)

// Upstream returns the resource below.
func (sc *Scope[P]) Upstream() mr.MemoryResource[P] { return sc.upstream }

// Properties implements [mr.PropertyReporter].
func (sc *Scope[P]) Properties() mr.Properties {
	properties := sc.below
	properties.Ending = mr.EndsWithOwner
	return properties
}

// Allocate returns a block that lasts until it is freed or the scope ends.
func (sc *Scope[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if sc.ended.Load() {
		return 0, errScopeEnded
	}
	ticket := ticketIf(sc.below.Owned(), sc.upstream)
	p, err := sc.upstream.Allocate(l, s)
	if err != nil || l.Empty() {
		return p, err
	}
	sc.blocks.Add(p, l, s)
	if sc.below.Owned() {
		if err := ticket.ClaimWith(p, func(owners *mr.Stream) error { return sc.endBlock(p, owners) }); err != nil {
			_ = sc.blocks.Free(p, l, nil)
			return 0, err
		}
	}
	if sc.ended.Load() { // meanwhile, and End may not have seen the block
		return 0, errors.Join(errScopeEnded, sc.endBlock(p, sc.stream))
	}
	return p, nil
}

// Deallocate frees a block early. Once End has freed it, the error matches [mr.ErrClosed] and no harm is done.
func (sc *Scope[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	known := false
	err := sc.blocks.Free(p, l, func(*mr.Stream, mr.Uses) error {
		known = true
		return sc.upstream.Deallocate(p, l, s)
	})
	if !known && errors.Is(err, mr.ErrInvalidPointer) && sc.ended.Load() {
		return errScopeEnded
	}
	return err
}

// Resize implements [mr.Resizer].
func (sc *Scope[P]) Resize(c mr.Resizing[P]) error {
	if err := c.CheckAsked(sc); err != nil {
		return err
	}
	if sc.ended.Load() {
		return errScopeEnded
	}
	return sc.blocks.Resize(c, func(allocatedOn *mr.Stream, _ mr.Uses) (*mr.Stream, error) {
		return allocatedOn, c.PassTo(sc.upstream)
	})
}

// Claim implements [mr.Owner].
func (sc *Scope[P]) Claim(c mr.Claim) error {
	err := sc.blocks.Claim(c)
	if err == nil && sc.ended.Load() { // meanwhile, and End may have missed the claim
		_, _ = sc.blocks.End(P(c.Addr), sc.stream) // if that fails, the block stays for another call of End
	}
	return err
}

// Leftovers counts the blocks that were still live when a scope ended.
type Leftovers struct{ Blocks, Bytes int }

// End frees every live block behind the work queued on the scope's stream and on the stream that it came from, and
// returns what it freed. Later allocations fail. A block whose free fails stays, for another call.
//
// A buffer goes as by [mr.Buffer.Free], through the layers above the scope: also behind the other streams that used it,
// or when a graph that uses it is closed. Its operations then fail. For a bare block, the caller orders the scope's
// stream after any other use.
//
// It does not wait if the upstream's free does not, as with a pool or [StreamOrdered].
func (sc *Scope[P]) End() (Leftovers, error) {
	sc.ended.Store(true)
	before := sc.blocks.Stats()
	err := sc.blocks.EndAll(sc.stream, func(p P) error { return sc.freeUnclaimed(p, sc.stream) })
	after := sc.blocks.Stats()
	return Leftovers{after.Blocks.Removed - before.Blocks.Removed, after.Live.Removed - before.Live.Removed}, err
}

// endBlock ends one block, behind the work on the stream of this scope or of an owner below it.
func (sc *Scope[P]) endBlock(p P, owners *mr.Stream) error {
	if handled, err := sc.blocks.End(p, owners); handled {
		return err
	}
	return sc.freeUnclaimed(p, owners)
}

func (sc *Scope[P]) freeUnclaimed(p P, owners *mr.Stream) (err error) {
	block, _, _ := sc.blocks.Lookup(p)
	// If the block is no longer there, another goroutine has freed it.
	_ = sc.blocks.Free(block.Ptr, block.Layout, func(allocatedOn *mr.Stream, uses mr.Uses) error {
		var on *mr.Stream
		if on, err = uses.EndStream(mr.DeviceOf(sc.upstream), p.Kind(), allocatedOn, owners); err == nil {
			err = sc.upstream.Deallocate(block.Ptr, block.Layout, on)
		}
		return err
	})
	return err
}
