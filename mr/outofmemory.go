package mr

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/units"
)

// An OutOfMemoryError says who refused a request, why, and what would help. It matches [ErrOutOfMemory].
// Sizes are in bytes, and 0 where unknown. A layer that has more to tell returns an amended copy.
type OutOfMemoryError struct {
	// Layer names who refused: "device" or "host" if that is full, else a name such as "pool" or "limit".
	Layer     string
	Requested int // by the caller
	Limit     int // the refusing layer's cap; for a device, its memory
	Free      int // what was left under that cap

	// The state of the nearest pool or budget, as in [Stats].
	Live, Cached, Pending, LargestFree int

	// PrivatePools are the pools for graphs that are built on the refusing stack. Their memory is part of Live.
	PrivatePools []PrivatePool
	// Freed memory, in any layer, that the request could not have: an open graph or an export still holds it, or it is
	// cached for other streams, whose work may still use it.
	ForGraphs, ForExports, ForOtherStreams int
	// Outside is how much of a device that refused is held by others: allocators, libraries and processes.
	Outside int

	// Holders are the call sites or labels that hold the most, largest first, where a layer tracks them.
	Holders []Holder

	// Wait is set if waiting would help. It blocks, with no lock held, until a retry is worth making.
	Wait func(ctx context.Context) error
	// TrimmingHelps says that idle memory, given back with [Trim], would make room.
	TrimmingHelps bool
	// PagingHelps says that enough is free but in pieces, which a paged pool would put together.
	PagingHelps bool

	// OthersCouldHelp says that a pool lacks only free memory on the device, as one that keeps headroom may.
	OthersCouldHelp bool
	// Err is the underlying cause, if any.
	Err error
}

// A Holder is a call site or label with live memory.
type Holder struct {
	Name          string
	Bytes, Blocks int
}

// Error gives the figures in human units, and the remedy.
func (e *OutOfMemoryError) Error() string {
	var text strings.Builder
	fmt.Fprintf(&text, "out of memory: %s refused %s", e.Layer, units.Format(e.Requested))
	if e.Limit > 0 {
		fmt.Fprintf(&text, " with %s of %s free", units.Format(e.Free), units.Format(e.Limit))
	}
	if e.Live+e.Cached+e.Pending > 0 {
		fmt.Fprintf(&text, "; %s live, %s pending", units.Format(e.Live), units.Format(e.Pending))
	}
	if e.Cached > 0 {
		fmt.Fprintf(&text, ", %s cached, largest free block %s", units.Format(e.Cached), units.Format(e.LargestFree))
	}
	if held := e.heldBy(); held != nil {
		fmt.Fprintf(&text, "; %s", strings.Join(held, ", "))
	}
	separator := "; largest holders: "
	for _, h := range e.Holders {
		fmt.Fprintf(&text, "%s%q (%s)", separator, h.Name, units.Format(h.Bytes))
		separator = ", "
	}
	fmt.Fprintf(&text, "; %s", e.remedy())
	if e.Err != nil {
		fmt.Fprintf(&text, ": %v", e.Err)
	}
	return text.String()
}

// poolsShown keeps the message readable where each of many graphs has a pool.
const poolsShown = 3

// heldBy lists, largest pools first, the memory that is in none of the program's blocks and yet out of reach.
func (e *OutOfMemoryError) heldBy() (held []string) {
	add := func(bytes int, format string, args ...any) {
		if bytes > 0 {
			held = append(held, units.Format(bytes)+" "+fmt.Sprintf(format, args...))
		}
	}
	pools := slices.SortedStableFunc(slices.Values(e.PrivatePools), func(a, b PrivatePool) int {
		return cmp.Compare(b.Stats.Reserved.Current, a.Stats.Reserved.Current)
	})
	rest := 0
	for i, p := range pools {
		if i >= poolsShown {
			rest += p.Stats.Reserved.Current
			continue
		}
		add(p.Stats.Reserved.Current, "in private pool %d (%d graph(s), %s in use)",
			p.Number, p.Graphs, units.Format(p.Stats.Live.Current))
	}
	add(rest, "in other private pools")
	add(e.ForGraphs, "freed but held for open graphs")
	add(e.ForExports, "freed but held for exports")
	add(e.ForOtherStreams, "cached for other streams")
	add(e.Outside, "of the device held outside this allocator")
	return held
}

// NotePending is for a layer that holds freed bytes until f completes. If an open graph or an export holds f, it adds
// them to ForGraphs or ForExports.
func (e *OutOfMemoryError) NotePending(f Fence, bytes int) {
	if _, why := f.holder(); errors.Is(why, ErrCapturing) {
		e.ForGraphs += bytes
	} else if why != nil {
		e.ForExports += bytes
	}
}

// NoteReserved is for a layer that knows how many bytes its stack has taken from the device. If it is the device that
// refused, it sets Outside.
func (e *OutOfMemoryError) NoteReserved(bytes int) {
	if e.Layer == "device" {
		e.Outside = max(0, e.Limit-e.Free-bytes)
	}
}

func (e *OutOfMemoryError) remedy() string {
	var remedies []string
	if e.Wait != nil {
		remedies = append(remedies, "waiting would help (use mr.AllocateContext)")
	}
	if e.TrimmingHelps {
		remedies = append(remedies, "trimming would help (use mr.Trim)")
	}
	if e.PagingHelps {
		remedies = append(remedies, "paging would help (use pool.NewPaged)")
	}
	switch {
	case remedies != nil:
		return strings.Join(remedies, ", ")
	case e.Limit > 0 && e.Requested > e.Limit:
		return "it would not fit even if everything were freed"
	}
	return "something must be freed first"
}

// Is matches [ErrOutOfMemory].
func (e *OutOfMemoryError) Is(target error) bool { return target == ErrOutOfMemory }

// Unwrap returns the underlying cause.
func (e *OutOfMemoryError) Unwrap() error { return e.Err }

// AllocateContext allocates from r. Where a refusal says that waiting for queued work would help, it waits and tries
// again, until ctx ends. It does not wait for another goroutine to free: that is a budget's job.
func AllocateContext[P Pointer](ctx context.Context, r MemoryResource[P], l Layout, s *Stream) (P, error) {
	if r == nil {
		return 0, errNoResource
	}
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	for {
		p, err := allocateHeeding(ctx, r, l, s)
		if err == nil {
			return p, nil
		}
		if err := awaitRetry(ctx, err, l.Size); err != nil {
			return 0, err
		}
	}
}

// awaitRetry waits until a request for size bytes that has failed is worth making again, or else returns its error.
func awaitRetry(ctx context.Context, err error, size int) error {
	refusal, ok := errors.AsType[*OutOfMemoryError](err)
	if !ok || refusal.Wait == nil {
		return err
	}
	if err = refusal.Wait(ctx); err == nil {
		err = ctx.Err()
	}
	if err != nil {
		return fmt.Errorf("waiting for %s from the %s: %w", units.Format(size), refusal.Layer, err)
	}
	return nil
}

// allocateHeeding is Allocate, during which [Stream.AllocatesWithContext] reports true if ctx can end.
func allocateHeeding[P Pointer](ctx context.Context, r MemoryResource[P], l Layout, s *Stream) (P, error) {
	if ctx.Done() != nil {
		s.callsWithContext().Add(1)
		defer s.callsWithContext().Add(-1)
	}
	return r.Allocate(l, s)
}

// AllocatesWithContext reports whether [AllocateContext] is calling a resource for the stream, with a context that can
// end. A resource that would block in Allocate should then soon refuse with a Wait function, which is given the
// context.
func (s *Stream) AllocatesWithContext() bool { return s.callsWithContext().Load() > 0 }

func (s *Stream) callsWithContext() *atomic.Int32 {
	if s == nil {
		return &nilStreamWithContext
	}
	return &s.withContext
}

// nilStreamWithContext is the nil stream's Stream.withContext.
var nilStreamWithContext atomic.Int32

var errNoResource = errors.New("the resource is nil")
