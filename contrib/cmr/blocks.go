//go:build cgo

package cmr

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/gpumr/gpumr/contrib/internal/room"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// untypedBlocks is [blocks] without its pointer type, which C does not have.
type untypedBlocks interface {
	allocate(ctx context.Context, l mr.Layout, s *mr.Stream) (driver.Addr, error)
	layoutAt(addr driver.Addr, size int) (mr.Layout, error)
	deallocate(addr driver.Addr, l mr.Layout, s *mr.Stream) error
	trim(ctx context.Context) error
	stats() mr.Stats
}

// blocks are those that C holds. The table lets C free without a size on any resource, and keeps it from freeing what
// Go holds. It is itself a resource, so that an arena or a scope below can end a block through it.
type blocks[P mr.Pointer] struct {
	upstream    mr.MemoryResource[P]
	owned       bool
	waitForRoom time.Duration
	afterFree   func()
	waiters     room.Waiters
	table       mr.BlockTable[P, struct{}]
}

func newBlocks[P mr.Pointer](r mr.MemoryResource[P], waitForRoom time.Duration, afterFree func()) *blocks[P] {
	return &blocks[P]{upstream: r, owned: mr.PropertiesOf(r).Owned(), waitForRoom: waitForRoom, afterFree: afterFree}
}

// Upstream implements [mr.Adaptor].
func (b *blocks[P]) Upstream() mr.MemoryResource[P] { return b.upstream }

// Allocate implements [mr.MemoryResource].
func (b *blocks[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	var ticket mr.Ticket[P]
	if b.owned {
		ticket = mr.TicketFor(b.upstream)
	}
	p, err := b.upstream.Allocate(l, s)
	if err != nil || l.Empty() {
		return 0, err
	}
	b.table.Add(p, l, struct{}{})
	if err := ticket.Claim(b, p, l, s); err != nil {
		_ = b.table.Free(p, l, nil) // its owner has ended it
		return 0, err
	}
	return p, nil
}

// Deallocate implements [mr.MemoryResource].
func (b *blocks[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if err := b.table.Free(p, l, func(struct{}, mr.Uses) error { return b.upstream.Deallocate(p, l, s) }); err != nil {
		return err
	}
	b.waiters.NoteFree()
	b.afterFree()
	return nil
}

// Lookup implements [mr.Finder].
func (b *blocks[P]) Lookup(p P) (mr.Block[P], bool) {
	block, _, found := b.table.Lookup(p)
	return block, found
}

// allocate first asks without the context, which would cost a warm call more than the pool does.
func (b *blocks[P]) allocate(ctx context.Context, l mr.Layout, s *mr.Stream) (driver.Addr, error) {
	p, err := b.Allocate(l, s)
	if err == nil {
		return driver.Addr(p), nil
	}
	if b.waitForRoom > 0 {
		ctx, cancel := context.WithTimeout(ctx, b.waitForRoom)
		defer cancel()
		p, err = room.Await(ctx, &b.waiters, b, l, s, 0, err)
	} else if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); ok && refusal.Wait != nil {
		p, err = mr.AllocateContext(ctx, b, l, s)
	}
	return driver.Addr(p), err
}

// layoutAt returns the layout of the live block that starts at addr, whose size must be the one given unless that is 0.
func (b *blocks[P]) layoutAt(addr driver.Addr, size int) (mr.Layout, error) {
	block, _ := b.Lookup(P(addr))
	l := block.Layout
	l.Size = cmp.Or(size, l.Size)
	return l, block.CheckFree(P(addr), l)
}

func (b *blocks[P]) deallocate(addr driver.Addr, l mr.Layout, s *mr.Stream) error {
	return b.Deallocate(P(addr), l, s)
}

func (b *blocks[P]) trim(ctx context.Context) error { return mr.Trim(ctx, b.upstream, 0) }

func (b *blocks[P]) stats() mr.Stats { return b.table.Stats() }
