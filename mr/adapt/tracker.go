package adapt

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/gpumr/gpumr/internal/holders"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Tracker is a [Sink] that knows who allocated each live block. While it is attached, the observer's out-of-memory
// errors name the largest holders. The zero Tracker is ready to use.
type Tracker struct {
	mu   sync.Mutex // guards live
	live holders.Live[*mr.Record]
}

// Wants implements [Sink].
func (t *Tracker) Wants(a mr.Action, _ driver.Addr, _ int) Detail {
	if a == mr.Allocated {
		return RecordWithStack
	}
	return plainIf(a == mr.Freed || a == mr.FreeFailed)
}

// Record implements [Sink].
func (t *Tracker) Record(r mr.Record) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch r.Action {
	case mr.Allocated:
		t.live.Add(r.Addr, new(r))
	case mr.Freed:
		t.live.Remove(r)
	case mr.FreeFailed:
		t.live.Restore(r)
	}
}

// Live returns the allocation record of each live block, in address order.
func (t *Tracker) Live() []mr.Record {
	t.mu.Lock()
	blocks := slices.Collect(maps.Values(t.live.Blocks))
	t.mu.Unlock()
	slices.SortFunc(blocks, func(a, b *mr.Record) int { return cmp.Compare(a.Addr, b.Addr) })
	records := make([]mr.Record, len(blocks))
	for i, block := range blocks {
		records[i] = *block
	}
	return records
}

// Holders sums the live blocks by label and call site, largest first.
func (t *Tracker) Holders() []mr.Holder {
	var sum holders.Sum
	for _, r := range t.Live() {
		sum.Add(r.Label, r.Stack, r.Layout.Size, 1)
	}
	return sum.Sorted()
}

// Leaks returns an error that lists the holders of live blocks, or nil if there are none.
func (t *Tracker) Leaks() error {
	var leaks []error
	for _, h := range t.Holders() {
		leaks = append(leaks, fmt.Errorf("leaked %s in %d block(s) from %q", units.Format(h.Bytes), h.Blocks, h.Name))
	}
	return errors.Join(leaks...)
}

// holdersShown keeps an out-of-memory error readable.
const holdersShown = 3

// nameHolders adds the largest holders to a refusal that names none, if a sink knows them.
func nameHolders(err error, sinks []*attachment) error {
	refusal, ok := errors.AsType[*mr.OutOfMemoryError](err)
	if !ok || refusal.Holders != nil {
		return err
	}
	for _, sink := range sinks {
		knower, ok := sink.Sink.(interface{ Holders() []mr.Holder })
		if !ok {
			continue
		}
		if largest := knower.Holders(); len(largest) > 0 {
			named := *refusal
			named.Holders = largest[:min(len(largest), holdersShown)]
			text := strings.Replace(err.Error(), refusal.Error(), named.Error(), 1)
			if text == named.Error() && errors.Is(refusal, err) {
				return &named
			}
			return &amendedError{text, []error{&named, err}}
		}
	}
	return err
}

// An amendedError puts a better refusal in front of an error that wraps the old one.
type amendedError struct {
	text   string
	causes []error
}

func (e *amendedError) Error() string   { return e.text }
func (e *amendedError) Unwrap() []error { return e.causes }
