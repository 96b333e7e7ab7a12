package adapt_test

import (
	"sync/atomic"
	"testing"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

type forwarding struct{ upstream onDevice }

func (f *forwarding) Allocate(l mr.Layout, s *mr.Stream) (device.Ptr, error) {
	return f.upstream.Allocate(l, s)
}

func (f *forwarding) Deallocate(p device.Ptr, l mr.Layout, s *mr.Stream) error {
	return f.upstream.Deallocate(p, l, s)
}

// Each round is an allocation and a free, so compare what a layer adds with two atomic operations.
func BenchmarkOverAPool(b *testing.B) {
	k := newKit(b, sim.Config{})
	server := budgetOf(b, oneMiB, adapt.BudgetOptions{})
	tenant := budgetOf(b, oneMiB, adapt.BudgetOptions{Parent: server})
	for _, layer := range []struct {
		name string
		r    onDevice
	}{
		{"nothing", k.pool},
		{"EmptyLayer", &forwarding{k.pool}},
		{"Limit", adapt.Limit(k.pool, oneMiB)},
		{"NestedBudget", adapt.Charge(k.pool, tenant)},
		{"MultiStream", adapt.MultiStream(k.pool)},
	} {
		b.Run(layer.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				p, err := layer.r.Allocate(bytesOf(oneKiB), k.a)
				if err != nil || layer.r.Deallocate(p, bytesOf(oneKiB), k.a) != nil {
					b.Fatal("failed", err)
				}
			}
		})
	}
	b.Run("TwoAtomicsAlone", func(b *testing.B) {
		var n atomic.Int64
		for b.Loop() {
			n.Add(1)
			n.Add(-1)
		}
	})
}

func BenchmarkRequestBudgetAndScope(b *testing.B) {
	k := newKit(b, sim.Config{})
	tenant := budgetOf(b, oneMiB, adapt.BudgetOptions{Parent: budgetOf(b, oneMiB, adapt.BudgetOptions{})})
	ctx := b.Context()
	b.ReportAllocs()
	for b.Loop() {
		request, err := tenant.Reserve(ctx, oneKiB)
		if err != nil {
			b.Fatal(err)
		}
		scope := adapt.NewScope(adapt.Charge(k.pool, request), k.a)
		_, _ = scope.Allocate(bytesOf(oneKiB), k.a)
		if left, err := scope.End(); left.Blocks != 1 || err != nil || request.Close() != nil {
			b.Fatal(left, err)
		}
	}
}
