//go:build cgo

package cmr

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumr/gpumr/contrib/internal/room"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// untypedBlocks is [blocks] without its pointer type, which C does not have.
type untypedBlocks interface {
	allocate(ctx context.Context, r request) (driver.Addr, error)
	layoutAt(addr driver.Addr, size int) (mr.Layout, error)
	deallocate(addr driver.Addr, l mr.Layout, s *mr.Stream) error
	trim(ctx context.Context) error
	stats() mr.Stats
}

type request struct {
	layout      mr.Layout
	stream      *mr.Stream
	foreignOn   *mr.Device // set if the block is for a foreign stream of that device, which a sleep could not wait for
	waitForRoom time.Duration
}

// blocks are those that C holds. The table lets C free without a size on any resource, and keeps it from freeing what
// Go holds.
type blocks[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	waiters  room.Waiters
	table    mr.BlockTable[P, *mr.Residency] // each with the residency that it retains, or nil
}

func newBlocks[P mr.Pointer](r mr.MemoryResource[P]) *blocks[P] {
	if mr.PropertiesOf(r).Owned() {
		r = unending[P]{r}
	}
	return &blocks[P]{upstream: r}
}

// An unending resource keeps an arena or a scope below from ending its blocks. C could not be told of that, and might
// later free another's block at the same address.
type unending[P mr.Pointer] struct{ mr.MemoryResource[P] }

// Upstream implements [mr.Adaptor].
func (u unending[P]) Upstream() mr.MemoryResource[P] { return u.MemoryResource }

// Allocate implements [mr.MemoryResource].
func (u unending[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	ticket := mr.TicketFor(u.MemoryResource)
	p, err := u.MemoryResource.Allocate(l, s)
	if err != nil {
		return 0, err
	}
	return p, ticket.ClaimWith(p, refuseToEnd)
}

func refuseToEnd(*mr.Stream) error {
	return fmt.Errorf("%w: C still holds a block, which stays until C frees it", mr.ErrLiveBlocks)
}

func (b *blocks[P]) allocate(ctx context.Context, r request) (driver.Addr, error) {
	p, err := b.fromUpstream(ctx, r)
	if err != nil || r.layout.Empty() {
		return 0, err
	}
	residency := r.foreignOn.ResidencyOf(driver.Addr(p))
	if err := residency.Retain(); err != nil { // the pool has fallen asleep meanwhile
		return 0, errors.Join(err, r.foreignOn.Undo(func() error { return b.upstream.Deallocate(p, r.layout, nil) }))
	}
	b.table.Add(p, r.layout, residency)
	return driver.Addr(p), nil
}

// fromUpstream first asks without the context, which would cost a warm call more than the pool does.
func (b *blocks[P]) fromUpstream(ctx context.Context, r request) (P, error) {
	p, err := b.upstream.Allocate(r.layout, r.stream)
	if err == nil {
		return p, nil
	}
	if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); ok && refusal.Wait != nil {
		p, err = mr.AllocateContext(ctx, b.upstream, r.layout, r.stream)
	}
	if err == nil || r.waitForRoom == 0 {
		return p, err
	}
	ctx, cancel := context.WithTimeout(ctx, r.waitForRoom)
	defer cancel()
	return room.Await(ctx, &b.waiters, b.upstream, r.layout, r.stream, 0, err)
}

// layoutAt returns the layout of the live block that starts at addr, whose size must be the one given unless that is 0.
func (b *blocks[P]) layoutAt(addr driver.Addr, size int) (mr.Layout, error) {
	block, _, _ := b.table.Lookup(P(addr))
	l := block.Layout
	l.Size = cmp.Or(size, l.Size)
	return l, block.CheckFree(P(addr), l)
}

func (b *blocks[P]) deallocate(addr driver.Addr, l mr.Layout, s *mr.Stream) error {
	return b.table.Free(P(addr), l, func(residency *mr.Residency, _ mr.Uses) error {
		if err := b.upstream.Deallocate(P(addr), l, s); err != nil {
			return err
		}
		residency.Release()
		b.waiters.NoteFree()
		return nil
	})
}

func (b *blocks[P]) trim(ctx context.Context) error { return mr.Trim(ctx, b.upstream, 0) }

func (b *blocks[P]) stats() mr.Stats { return b.table.Stats() }
