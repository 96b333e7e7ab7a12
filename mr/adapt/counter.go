package adapt

import (
	"errors"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr"
)

// A Counter is a resource that keeps statistics of the blocks that pass through it: one user's share of a pool, or the
// figures of a resource that has none.
type Counter[P mr.Pointer] struct {
	upstream mr.MemoryResource[P]
	owned    bool // an owner below may end the blocks

	mu           sync.Mutex // guards the fields below
	whole        tally
	measurements []*tally // replaced, never changed
}

// A tally is the part of [mr.Stats] that can be seen from above.
type tally struct{ mr.Stats }

// Count returns a counter of the calls to r.
func Count[P mr.Pointer](r mr.MemoryResource[P]) *Counter[P] {
	return &Counter[P]{upstream: orMissing(r), owned: mr.PropertiesOf(r).Owned()}
}

// Upstream returns the resource below.
func (c *Counter[P]) Upstream() mr.MemoryResource[P] { return c.upstream }

// Allocate implements [mr.MemoryResource].
func (c *Counter[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	ticket := ticketIf(c.owned, c.upstream)
	p, err := c.upstream.Allocate(l, s)
	if err != nil || l.Empty() {
		if _, refused := refusalIn(err, l); refused {
			c.count((*tally).refused, l.Size)
		}
		return p, err
	}
	c.count((*tally).allocated, l.Size)
	if err := ticket.Claim(c, p, l, s); err != nil {
		c.count((*tally).freed, l.Size)
		return 0, err
	}
	return p, nil
}

// Deallocate implements [mr.MemoryResource].
func (c *Counter[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	if l.Size < 0 || l.Empty() {
		return c.upstream.Deallocate(p, l, s)
	}
	// The count comes first: another goroutine may be given the memory before the upstream returns.
	measurements := c.count((*tally).freed, l.Size)
	err := c.upstream.Deallocate(p, l, s)
	if err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.apply(measurements, (*tally).kept, l.Size)
	}
	return err
}

// Resize implements [mr.Resizer].
func (c *Counter[P]) Resize(r mr.Resizing[P]) error {
	if err := r.CheckAsked(c); err != nil {
		return err
	}
	if r.Change() >= 0 {
		err := r.PassTo(c.upstream)
		if err == nil {
			c.count((*tally).resized, r.Change())
		} else if refusedForGood(r, err) {
			c.count((*tally).refused, r.Change())
		}
		return err
	}
	measurements := c.count((*tally).resized, r.Change()) // first, as in a free
	err := r.PassTo(c.upstream)
	if err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.apply(measurements, func(t *tally, size int) { t.Live.Restore(size) }, -r.Change())
	}
	return err
}

// refusedForGood reports whether err refuses a growth for lack of memory, and the block will not try to move instead.
func refusedForGood[P mr.Pointer](r mr.Resizing[P], err error) bool {
	return r.Layout.Room > 0 && errors.Is(err, mr.ErrOutOfMemory)
}

// count returns the measurements that saw the event.
func (c *Counter[P]) count(event func(*tally, int), size int) []*tally {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.apply(c.measurements, event, size)
	return c.measurements
}

// apply needs mu.
func (c *Counter[P]) apply(measurements []*tally, event func(*tally, int), size int) {
	event(&c.whole, size)
	for _, t := range measurements {
		event(t, size)
	}
}

func (t *tally) refused(int) { t.Failures++ }

func (t *tally) allocated(size int) {
	t.Blocks.Add(1)
	t.Live.Add(size)
}

func (t *tally) freed(size int) {
	t.Blocks.Remove(1)
	t.Live.Remove(size)
}

func (t *tally) resized(change int) { t.Live.Change(change) }

// kept takes back a free that failed.
func (t *tally) kept(size int) {
	t.Blocks.Restore(1)
	t.Live.Restore(size)
}

// Stats returns the upstream's figures, if it has any, with this layer's own Blocks, Live and Failures.
func (c *Counter[P]) Stats() mr.Stats {
	stats, _ := mr.StatsOf(c.upstream)
	c.mu.Lock()
	defer c.mu.Unlock()
	stats.Blocks, stats.Live, stats.Failures = c.whole.Blocks, c.whole.Live, c.whole.Failures
	return stats
}

// ResetStats implements [mr.StatsResetter]. It leaves measurements alone.
func (c *Counter[P]) ResetStats(which mr.Reset) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.whole.Reset(which)
}

// Measure counts from zero until stop is first called, which returns the Blocks, Live and Failures of that time alone.
// So Live.Peak is the most that the code in between needed, and Live.Current what it kept, or if negative, gave up.
// Measurements can nest and overlap.
func (c *Counter[P]) Measure() (stop func() mr.Stats) {
	t := &tally{}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.measurements = append(slices.Clip(c.measurements), t)
	return func() mr.Stats {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.measurements = without(slices.Clone(c.measurements), t)
		return t.Stats
	}
}
