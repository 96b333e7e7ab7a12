//go:build cgo

// Package cmr makes any memory resource into an allocator for C and C++, so that the libraries in a Go process can
// share its pools, budgets and profiles. It is the inverse of [mr.FromFuncs].
//
// The package's folder has two headers. gpumr.h declares the struct that [Struct] returns, and gpumr.hpp makes that
// into a memory resource of the standard library, Thrust or RMM.
package cmr

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// Options configure an [Allocator].
type Options struct {
	// Name is for the C library's logs, and has at most 63 bytes. The default is "gpumr".
	Name string
	// WaitForRoom is how long an allocation that does not fit waits for others to free, in no set order, before it is
	// refused. What could never fit is refused at once. Apart from this, an allocation waits for queued work where that
	// would help, as [mr.Make] does.
	WaitForRoom time.Duration
	// Device is the GPU whose streams C names, NULL included. The default is the resource's. Pinned and managed memory
	// serve every GPU of their back end, so make an allocator for each.
	Device *mr.Device
}

// An Allocator serves calls from C, on any thread, out of a resource. It is safe for concurrent use.
type Allocator struct {
	id          allocatorID
	name        string
	waitForRoom time.Duration
	blocks      untypedBlocks
	streams     streams
	failures    failures

	closed   atomic.Bool
	holds    atomic.Int64    // one for each live block and allocation under way, and one until Close
	waits    context.Context // ends at Close
	endWaits context.CancelFunc
}

var errClosed = fmt.Errorf("the allocator is %w", mr.ErrClosed)

// New returns an allocator over r, which is best a pool or a stack on one. Close it before r.
func New[P mr.Pointer](r mr.MemoryResource[P], opts Options) (*Allocator, error) {
	switch {
	case r == nil:
		return nil, errors.New("cmr: the allocator has no resource")
	case len(opts.Name) > maxNameLength || strings.ContainsRune(opts.Name, 0):
		return nil, fmt.Errorf("cmr: the name %q has a NUL, or more than %d bytes", opts.Name, maxNameLength)
	case opts.WaitForRoom < 0:
		return nil, fmt.Errorf("cmr: WaitForRoom is negative: %v", opts.WaitForRoom)
	}
	dev, err := deviceOfStreams(r, opts.Device)
	if err != nil {
		return nil, err
	}
	a := &Allocator{id: newID(), name: cmp.Or(opts.Name, "gpumr"), waitForRoom: opts.WaitForRoom}
	a.waits, a.endWaits = context.WithCancel(context.Background())
	a.blocks = newBlocks(r)
	a.streams.kind, a.streams.dev, a.streams.known = P(0).Kind(), dev, map[driver.Stream]*mr.Stream{}
	a.holds.Store(1)
	allocators.Store(a.id, a)
	return a, nil
}

// deviceOfStreams returns the device whose streams C names, which is nil only for plain host memory.
func deviceOfStreams[P mr.Pointer](r mr.MemoryResource[P], chosen *mr.Device) (*mr.Device, error) {
	switch own, kind := mr.DeviceOf(r), P(0).Kind(); {
	case own == nil && chosen == nil && kind != mr.HostMemory:
		return nil, fmt.Errorf("cmr: %w: the resource has none for C's streams, or cannot open it; set Options.Device",
			mr.ErrNoDevice)
	case own == nil, chosen == nil, own.Same(chosen), kind != mr.DeviceMemory && own.Backend() == chosen.Backend():
		return cmp.Or(chosen, own), nil
	}
	return nil, fmt.Errorf("cmr: %w: the resource's memory cannot be freed on %v", mr.ErrWrongDevice, chosen)
}

// UseStream says that the handle of s, when C passes it, means s, until that is closed. A pool then gives the stream
// its own freed blocks at once, with no driver call. The stream is one of gpumr's, or a wrapper that is
// [mr.WrapOptions.Stable]. So it must not be one that the C library captures into a graph itself: a free would not
// notice the capture, and the graph's block would be reused.
//
// Any other handle works too. But its owner may destroy it at any time and be given the same handle again, so a free on
// it takes driver calls, and the block is reused only once that work is done. Nor can a pool sleep while it has a block
// for such a handle.
func (a *Allocator) UseStream(s *mr.Stream) error {
	if err := a.streams.add(s); err != nil {
		return fmt.Errorf("cmr: %w", err)
	}
	return nil
}

// Close refuses later allocations, and ends those that wait. It reports the first free that failed, and the blocks that
// C still holds. Those stay valid, and C can free them. It is repeatable.
func (a *Allocator) Close() error {
	if !a.closed.Swap(true) {
		a.endWaits()
		a.release()
	}
	return errors.Join(a.blocks.stats().CheckClose("C allocator"), a.failures.firstFree())
}

// release drops a hold. After the last one C has no more use for the allocator, which lets go of its streams.
func (a *Allocator) release() {
	if a.holds.Add(-1) == 0 {
		allocators.Delete(a.id)
		a.streams.close()
	}
}

func (a *Allocator) allocate(l mr.Layout, handle driver.Stream, mayWait bool) (addr driver.Addr, err error) {
	// Less than the default gains nothing, and a pool would have to keep a record of it.
	if l.Check() == nil && l.Align <= mr.DefaultAlign {
		l.Align = 0
	}
	a.holds.Add(1)
	defer func() {
		if addr == 0 { // else the block keeps the hold
			a.release()
		}
	}()
	if a.closed.Load() {
		return 0, errClosed
	}
	// A foreign handle gets the nil stream, since a block that anyone can use at once suits any stream.
	s, foreign, err := a.streams.find(handle)
	if err != nil {
		return 0, err
	}
	r := request{layout: l, stream: s}
	if foreign {
		if err := a.streams.relays.check(a.streams.dev, handle); err != nil {
			return 0, err
		}
		r.foreignOn = a.streams.dev
	}
	if mayWait {
		r.waitForRoom = a.waitForRoom
	}
	if addr, err = a.blocks.allocate(a.waits, r); err != nil && a.closed.Load() {
		err = fmt.Errorf("%w: %w", errClosed, err)
	}
	return addr, err
}

// deallocate takes a size of 0 for one that is unknown.
func (a *Allocator) deallocate(addr driver.Addr, size int, handle driver.Stream, thread threadID) error {
	l, err := a.blocks.layoutAt(addr, size)
	var s *mr.Stream
	if err == nil {
		s, err = a.streams.forFree(handle, thread)
	}
	if err == nil {
		err = a.blocks.deallocate(addr, l, s)
	}
	if err != nil {
		a.failures.noteFree(err)
		return err
	}
	a.release()
	return nil
}

func (a *Allocator) trim() error {
	if a.closed.Load() {
		return errClosed
	}
	return a.blocks.trim(a.waits)
}
