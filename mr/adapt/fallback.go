package adapt

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/fanout"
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
	return &fallback[P]{Set: fanout.Set[P]{first, second}}
}

// Spill is [Fallback] from device memory to managed memory, which kernels can use in its place, though more slowly.
func Spill(r mr.MemoryResource[device.Ptr], to mr.MemoryResource[managed.Ptr]) mr.MemoryResource[device.Ptr] {
	if to == nil {
		return Fallback(r, nil)
	}
	return Fallback(r, Cast[device.Ptr](to))
}

type fallback[P mr.Pointer] struct {
	fanout.Set[P] // the first choice and the second
	failures      atomic.Int64
	ledger[P, mr.MemoryResource[P]]
}

func (f *fallback[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := l.Check(); err != nil || l.Size == 0 {
		return 0, err
	}
	source := f.Set[0]
	p, err := source.Allocate(l, s)
	if firstErr := err; errors.Is(firstErr, mr.ErrOutOfMemory) {
		source = f.Set[1]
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

func (f *fallback[P]) Stats() mr.Stats {
	stats := f.amend(f.Set.Stats())
	stats.Failures = int(f.failures.Load())
	return stats
}

func (f *fallback[P]) ResetStats(which mr.Reset) {
	f.reset(which)
	if which&mr.Totals != 0 {
		f.failures.Store(0)
	}
	f.Set.ResetStats(which)
}

func (f *fallback[P]) Lend(p P) (mr.Loan, error) {
	_, source, ok := f.holding(p)
	if !ok {
		return mr.Loan{}, errInNoBlock(p)
	}
	return fanout.Lend(source, p)
}
