package adapt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/managed"
)

// Fallback allocates from second whenever first is out of memory, even if waiting would have helped. Other errors are
// returned as they are. If both refuse, the error is the second's, and waits for whichever can be waited for.
//
// A growable block comes from the first that can page, and can grow only there.
//
// Its statistics count its own blocks and failures, and add up the other figures of the two.
func Fallback[P mr.Pointer](first, second mr.MemoryResource[P]) mr.MemoryResource[P] {
	if first == nil || second == nil {
		return unusable[P]{errNoUpstream}
	}
	return &fallback[P]{
		choices: [2]mr.MemoryResource[P]{first, second}, links: [2]mr.Link{mr.LinkTo(first), mr.LinkTo(second)},
		owned: [2]bool{mr.PropertiesOf(first).Owned(), mr.PropertiesOf(second).Owned()},
	}
}

// Spill is [Fallback] from device memory to managed memory, which kernels can use in its place, though more slowly.
func Spill(r mr.MemoryResource[device.Ptr], to mr.MemoryResource[managed.Ptr]) mr.MemoryResource[device.Ptr] {
	if to == nil {
		return Fallback(r, nil)
	}
	return Fallback(r, Cast[device.Ptr](to))
}

// A fallback is an [mr.Junction].
type fallback[P mr.Pointer] struct {
	choices            [2]mr.MemoryResource[P]
	links              [2]mr.Link
	owned              [2]bool // an owner below that choice may end its blocks
	failures           atomic.Int64
	liveBlocks[P, int] // each with the index of its choice
}

func (f *fallback[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if err := l.Check(); err != nil || l.Empty() {
		return 0, err
	}
	var errs [2]error
	for i, choice := range f.choices {
		ticket := ticketIf(f.owned[i], choice)
		p, err := choice.Allocate(l, s)
		if err == nil {
			return f.add(f, ticket, p, l, s, i)
		}
		cannotPage := l.Room > 0 && errors.Is(err, mr.ErrUnsupported)
		if errs[i] = err; !errors.Is(err, mr.ErrOutOfMemory) && !cannotPage {
			return 0, err
		}
	}
	if !errors.Is(errs[0], mr.ErrOutOfMemory) && !errors.Is(errs[1], mr.ErrOutOfMemory) {
		return 0, errs[0]
	}
	f.failures.Add(1)
	return 0, bothRefused(errs[0], errs[1])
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

// waitForEither joins the Wait functions of two refusals, either of which may be nil.
func waitForEither(a, b func(context.Context) error) func(context.Context) error {
	if a == nil {
		return b
	}
	if b == nil {
		return a
	}
	return func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		results := make(chan error, 2)
		go func() { results <- a(ctx) }()
		go func() { results <- b(ctx) }()
		first := <-results
		cancel()
		<-results
		return first
	}
}

func (f *fallback[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return f.table.Free(p, l, func(choice int, _ mr.Uses) error { return f.choices[choice].Deallocate(p, l, s) })
}

func (f *fallback[P]) Resize(c mr.Resizing[P]) error {
	return f.table.Resize(c, func(choice int, _ mr.Uses) (int, error) {
		err := c.PassTo(f.choices[choice])
		if refusedForGood(c, err) {
			f.failures.Add(1)
		}
		return choice, err
	})
}

func (f *fallback[P]) Upstreams() []mr.Link { return f.links[:] }

func (f *fallback[P]) Source(addr driver.Addr) mr.Link {
	if _, choice, found := f.table.Lookup(P(addr)); found {
		return f.links[choice]
	}
	return mr.Link{}
}

func (f *fallback[P]) Stats() mr.Stats {
	first, _ := mr.StatsOf(f.choices[0])
	second, _ := mr.StatsOf(f.choices[1])
	stats := f.amend(first.Plus(second))
	stats.Failures = int(f.failures.Load())
	return stats
}

func (f *fallback[P]) ResetStats(which mr.Reset) {
	f.table.ResetStats(which)
	if which&mr.Totals != 0 {
		f.failures.Store(0)
	}
}
