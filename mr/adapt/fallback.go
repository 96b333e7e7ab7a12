package adapt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/managed"
)

// Fallback allocates from second whenever first is out of memory, even if waiting would have helped. Other errors are
// returned as they are. If both refuse, the error is the second's, and waits for whichever can be waited for.
//
// Its statistics count its own blocks and failures, and add up the other figures of the two.
func Fallback[P mr.Pointer](first, second mr.MemoryResource[P]) mr.MemoryResource[P] {
	if first == nil || second == nil {
		return unusable[P]{errNoUpstream}
	}
	return &fallback[P]{first: first, second: second}
}

// Spill is [Fallback] from device memory to managed memory, which kernels can use in its place, though more slowly.
func Spill(r mr.MemoryResource[device.Ptr], to mr.MemoryResource[managed.Ptr]) mr.MemoryResource[device.Ptr] {
	if to == nil {
		return Fallback(r, nil)
	}
	return Fallback(r, Cast[device.Ptr](to))
}

type fallback[P mr.Pointer] struct {
	first, second mr.MemoryResource[P]
	failures      atomic.Int64
	ledger[P, mr.MemoryResource[P]]
}

func (f *fallback[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := l.Check(); err != nil || l.Size == 0 {
		return 0, err
	}
	source := f.first
	p, err := source.Allocate(l, s)
	if firstErr := err; errors.Is(firstErr, mr.ErrOutOfMemory) {
		source = f.second
		if p, err = source.Allocate(l, s); errors.Is(err, mr.ErrOutOfMemory) {
			f.failures.Add(1)
			err = bothRefused(firstErr, err)
		}
	}
	if err == nil {
		f.enter(p, l, source)
	}
	return p, err
}

func bothRefused(firstErr, secondErr error) error {
	first, ok := errors.AsType[*mr.OutOfMemoryError](firstErr)
	if !ok {
		return secondErr
	}
	second, ok := errors.AsType[*mr.OutOfMemoryError](secondErr)
	if !ok {
		return firstErr
	}
	amended := *second
	amended.Wait = waitForEither(first.Wait, second.Wait)
	amended.TrimmingHelps = first.TrimmingHelps || second.TrimmingHelps
	amended.Err = fmt.Errorf("%w (the first choice: %s)", cmp.Or(second.Err, mr.ErrOutOfMemory), first.Error())
	return &amended
}

func (f *fallback[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return f.release(p, l, func(source mr.MemoryResource[P]) error { return source.Deallocate(p, l, s) })
}

func (f *fallback[P]) Device() *mr.Device { return cmp.Or(mr.DeviceOf(f.first), mr.DeviceOf(f.second)) }

// Trim lets the first choice keep its memory before the second.
func (f *fallback[P]) Trim(ctx context.Context, keep int) error {
	err := mr.Trim(ctx, f.first, keep)
	kept, _ := mr.StatsOf(f.first)
	return errors.Join(err, mr.Trim(ctx, f.second, max(0, keep-kept.Reserved.Current)))
}

func (f *fallback[P]) Stats() mr.Stats {
	first, _ := mr.StatsOf(f.first)
	second, _ := mr.StatsOf(f.second)
	stats := f.amend(first.Plus(second))
	stats.Failures = int(f.failures.Load())
	return stats
}

func (f *fallback[P]) ResetStats(which mr.Reset) {
	f.reset(which)
	if which&mr.Totals != 0 {
		f.failures.Store(0)
	}
	mr.ResetStats(f.first, which)
	mr.ResetStats(f.second, which)
}

func (f *fallback[P]) Segments() []mr.Segment {
	segments := slices.Concat(mr.SegmentsOf(f.first), mr.SegmentsOf(f.second))
	slices.SortFunc(segments, func(a, b mr.Segment) int { return cmp.Compare(a.Addr, b.Addr) })
	return segments
}

func (f *fallback[P]) GrantPeer(peer *mr.Device) error {
	return errors.Join(mr.GrantPeer(f.first, peer), mr.GrantPeer(f.second, peer))
}

func (f *fallback[P]) Lend(p P) (mr.Loan, error) {
	_, source, ok := f.holding(p)
	if !ok {
		return mr.Loan{}, errInNoBlock(p)
	}
	return lend(source, p)
}
