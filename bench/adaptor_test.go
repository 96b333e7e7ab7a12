package bench

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/profile"
)

// BenchmarkAdaptor times an allocation and its free through one adaptor over a pool.
func BenchmarkAdaptor(b *testing.B) {
	dev := openDevice(b)
	s, p := newStream(b, dev), openResource(b, dev, "pool")
	logger := func(level slog.Level) *slog.Logger {
		return slog.New(slog.NewTextHandler(io.Discard, &slog.HandlerOptions{Level: level}))
	}
	for _, adaptor := range []struct {
		name string
		lineup.Memory
	}{
		{"none", p},
		{"limit", adapt.Limit(p, units.GiB)},
		{"count", adapt.Count(p)},
		{"align", adapt.Align(p, block.Size, 0)},
		{"cast", adapt.Cast[device.Ptr](p)},
		{"fallback", adapt.Fallback(p, device.New(dev))},
		{"retry", adapt.Retry(p, 1, func(*mr.OutOfMemoryError) bool { return false })},
		{"inject", adapt.Inject(p, adapt.Faults{})},
		{"zero", adapt.Zero(p)},
		{"guard", adapt.Guard(p)},
		{"scope", adapt.NewScope(p, s)},
		{"multi-stream", closing(adapt.MultiStream(p), nil)(b)},
		{"stream-ordered", patient{closing(adapt.StreamOrdered(p), nil)(b)}},
		{"observe", adapt.Observe(p)},
		{"log-off", adapt.Log(p, logger(slog.LevelError))},
		{"log-on", adapt.Log(p, logger(slog.LevelDebug))},
		{"csv", adapt.Observe(p, adapt.NewCSV(io.Discard))},
		{"tracker", adapt.Observe(p, new(adapt.Tracker))},
		{"history", adapt.Observe(p, new(adapt.History))},
		{"profile", adapt.Observe(p, new(profile.Profile))},
	} {
		b.Run("adaptor="+adaptor.name, func(b *testing.B) { timePairs(b, adaptor.Memory, s) })
	}
}

// patient waits where a refusal asks for that, as StreamOrdered's does now and then on CUDA and HIP.
type patient struct{ lineup.Memory }

func (p patient) Allocate(l mr.Layout, s *mr.Stream) (device.Ptr, error) {
	return mr.AllocateContext(context.Background(), p.Memory, l, s)
}

// BenchmarkLimit sets a limit beside the least that one could cost: an atomic operation in each call.
func BenchmarkLimit(b *testing.B) {
	dev := openDevice(b)
	s, p := newStream(b, dev), openResource(b, dev, "pool")
	b.Run("over=nothing", func(b *testing.B) { timePairs(b, p, s) })
	b.Run("over=atomic", func(b *testing.B) { timePairs(b, &oneAtomic{upstream: p}, s) })
	b.Run("over=limit", func(b *testing.B) { timePairs(b, adapt.Limit(p, units.GiB), s) })
}

type oneAtomic struct {
	upstream lineup.Memory
	used     atomic.Int64
}

func (a *oneAtomic) Allocate(l mr.Layout, s *mr.Stream) (device.Ptr, error) {
	a.used.Add(int64(l.Size))
	return a.upstream.Allocate(l, s)
}

func (a *oneAtomic) Deallocate(p device.Ptr, l mr.Layout, s *mr.Stream) error {
	a.used.Add(-int64(l.Size))
	return a.upstream.Deallocate(p, l, s)
}

// BenchmarkRequest times what a server does for each request: it reserves from a tenant's budget, takes three blocks
// in a scope, and ends both. A tenant's blocks are cleared unless it opts out, which is a driver call for each.
func BenchmarkRequest(b *testing.B) {
	b.Run("blocks=cleared", func(b *testing.B) { benchmarkRequest(b, false) })
	b.Run("blocks=uncleared", func(b *testing.B) { benchmarkRequest(b, true) })
}

func benchmarkRequest(b *testing.B, uncleared bool) {
	dev := openDevice(b)
	s, p := newStream(b, dev), openResource(b, dev, "pool")
	server := closing(adapt.NewBudget(units.GiB, adapt.BudgetOptions{}))(b)
	tenant := closing(adapt.NewBudget(units.MiB, adapt.BudgetOptions{Parent: server, Uncleared: uncleared}))(b)
	sizes := []int{1024, 4096, 65536}
	b.ReportAllocs()
	for b.Loop() {
		budget, err := tenant.Reserve(b.Context(), sizes...)
		if err != nil {
			b.Fatal(err)
		}
		scope := adapt.NewScope(adapt.Charge(p, budget), s)
		for _, size := range sizes {
			if _, err := scope.Allocate(mr.Layout{Size: size}, s); err != nil {
				b.Fatal(err)
			}
		}
		_, err = scope.End()
		if err = errors.Join(err, budget.Close()); err != nil {
			b.Fatal(err)
		}
	}
	require.Zero(b, tenant.Stats().Used)
}
