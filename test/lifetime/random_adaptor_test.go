package lifetime

// This file builds the layers that pass requests on.

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/pool"
)

// route sends small requests to another layer on the same upstream.
func (b builder[P]) route() *layer {
	small := pick(b.world, b.fixed, b.pool, b.arena)()
	r := must.Get(pool.Route(b.upstream(), pool.Bin[P]{MaxSize: 2 * kib, Resource: resourceOf[P](small)}))
	return add(b.world, over("Route", b.lower, small), r)
}

// fallback tries a layer that is soon full, and then that layer's upstream.
func (b builder[P]) fallback() *layer {
	first := pick(b.world, b.limit, b.arena)()
	if first == b.lower {
		return first
	}
	return add(b.world, over("Fallback", first, b.lower), adapt.Fallback(resourceOf[P](first), b.upstream()))
}

// limit adds a Limit, whose budget is hidden. The budget is empty if a request for all of it reaches the upstream.
func (b builder[P]) limit() *layer {
	size, probing, errReached := pick(b.world, 2, 16)*chunkSize, false, errors.New("the request passed the limit")
	limited := adapt.Limit(adapt.Inject(b.upstream(), adapt.Faults{Allocate: func(int, mr.Layout) error {
		if probing {
			return errReached
		}
		return nil
	}}), size)
	l := add(b.world, over("Limit", b.lower), limited)
	l.finish = func() error {
		probing = true
		if _, err := limited.Allocate(mr.Layout{Size: size}, nil); !errors.Is(err, errReached) {
			return fmt.Errorf("it has not been refunded: %w", err)
		}
		return nil
	}
	return l
}

// tenant charges a budget with a floor, or a reservation in such a budget.
func (b builder[P]) tenant() *layer {
	root := must.Get(adapt.NewBudget(32*chunkSize, adapt.BudgetOptions{CountPending: b.chance(4)}))
	return b.charge(root, 16*chunkSize)
}

// tenants shares an upstream and a parent between two tenants. The second serves what the first refuses.
func (b builder[P]) tenants() *layer {
	root := must.Get(adapt.NewBudget(16*chunkSize, adapt.BudgetOptions{}))
	first, second := b.charge(root, chunkSize), b.charge(root, 8*chunkSize)
	return add(b.world, over("Fallback", first, second), adapt.Fallback(resourceOf[P](first), resourceOf[P](second)))
}

func (b builder[P]) charge(root *adapt.Budget, limit int) *layer {
	tenant := must.Get(adapt.NewBudget(limit, adapt.BudgetOptions{Parent: root, Floor: pick(b.world, 0, chunkSize)}))
	name, charged := "Tenant", tenant
	if b.chance(4) {
		name, charged = "Reservation", must.Get(tenant.Reserve(context.Background(), limit))
	}
	l := add(b.world, over(name, b.lower), adapt.Charge(b.upstream(), charged))
	l.fresh = filledWith(0)
	l.finish = func() error {
		return errors.Join(wantZero("charged bytes", charged.Stats().Used), charged.Close(), tenant.Close())
	}
	return l
}

func (b builder[P]) zero() *layer {
	l := add(b.world, over("Zero", b.lower), adapt.Zero(b.upstream()))
	l.fresh = filledWith(0)
	return l
}

func (b builder[P]) guard() *layer {
	l := add(b.world, over("Guard", b.lower), adapt.Guard(b.upstream()))
	l.fresh, l.poisons = filledWith(0xFF), true
	return l
}

func (b builder[P]) observe() *layer {
	tracker := new(adapt.Tracker)
	l := add(b.world, over("Observe", b.lower), adapt.Observe(b.upstream(), tracker))
	l.finish = tracker.Leaks
	return l
}

func (b builder[P]) count() *layer {
	counter := adapt.Count(b.upstream())
	l := add(b.world, over("Count", b.lower), counter)
	l.finish = func() error {
		stats := counter.Stats()
		return errors.Join(wantZero("blocks", stats.Blocks.Current), wantZero("bytes", stats.Live.Current))
	}
	return l
}

// plainAdaptor adds one of the adaptors of which the model needs to know nothing.
func (b builder[P]) plainAdaptor() *layer {
	r := b.upstream()
	name := pick(b.world, "Align", "Cast", "Retry", "Inject", "MultiStream", "StreamOrdered", "PassThrough")
	switch name {
	case "Align":
		r = adapt.Align(r, 4*kib, kib)
	case "Cast":
		r = adapt.Cast[P](r)
	case "Retry":
		r = adapt.Retry(r, 2, func(*mr.OutOfMemoryError) bool { return true })
	case "Inject":
		r = adapt.Inject(r, adapt.Faults{Allocate: refuseEveryFifth})
	case "MultiStream":
		r = adapt.MultiStream(r)
	case "StreamOrdered":
		r = adapt.StreamOrdered(r)
	case "PassThrough":
		r = passThrough[P]{r}
	}
	l := over(name, b.lower)
	l.hidesResize = name == "PassThrough"
	return add(b.world, l, r)
}

func refuseEveryFifth(call int, _ mr.Layout) error {
	if call%5 == 0 {
		return mr.ErrOutOfMemory
	}
	return nil
}

func wantZero(what string, n int) error {
	if n != 0 {
		return fmt.Errorf("it still counts %d %s", n, what)
	}
	return nil
}
