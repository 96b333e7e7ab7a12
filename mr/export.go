package mr

// An export is one more use of a block: a fence that is held until the other process has let go.

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
)

// An Exporter is a resource that can keep a block in place while another process uses it. Every resource that hands out
// its memory again must be one, if its blocks are to be exported.
type Exporter interface {
	// Export keeps the live block that holds addr from being moved, reused or given back until a fence completes: a
	// free is put off or refused. If the resource maps pages itself, it returns those under the block, in address
	// order.
	Export(addr driver.Addr, until Fence) ([]Mapping, error)
}

// A Mapping is a physical page at an address.
type Mapping struct {
	Addr driver.Addr
	Size int
	Page driver.Page
}

var errExported = fmt.Errorf("%w: the block is still exported to another process", ErrInvalidPointer)

// Export has every layer of r hold the live block that p points into, until end is called, which is repeatable.
// It returns the pages under the block, or nil if it lies in a plain allocation. Package ipc is built on it.
func Export[P Pointer](r MemoryResource[P], p P) (pages []Mapping, end func() error, err error) {
	addr, export, supported := driver.Addr(p), &join{hold: errExported}, false
	LinkTo(r).follow(addr, func(l Link) bool {
		if exporter, ok := l.layer.(Exporter); ok {
			var mapped []Mapping
			mapped, err = exporter.Export(addr, Fence{join: export}.reuse())
			if supported = true; pages == nil { // a layer further up knows better how far the block reaches
				pages = mapped
			}
		}
		return err == nil
	})
	block, live := Lookup(r, p)
	switch {
	case err != nil:
	case !supported && (live || !CanLookup(r)):
		err = fmt.Errorf("%w: the resource cannot hold a block in place; use a pool or device.New", ErrUnsupported)
	case !live:
		err = errInNoBlock(addr)
	}
	if err != nil {
		return nil, nil, errors.Join(err, export.release())
	}
	// The layer that maps the pages may know only the chunk that the block lies in.
	lo, hi := driver.Addr(block.Ptr), driver.Addr(block.Ptr+P(block.Layout.Size))
	outside := func(m Mapping) bool { return m.Addr+driver.Addr(m.Size) <= lo || m.Addr >= hi }
	return slices.DeleteFunc(pages, outside), export.release, nil
}

// A UseReporter is a resource that knows of uses of its blocks other than the stream that they are freed on.
type UseReporter interface {
	// Uses returns a fence on the unfinished uses of the live block that holds addr, or the zero Fence.
	Uses(addr driver.Addr) (Fence, error)
}

// UsesOf returns a fence on the unfinished uses of a live block that any layer of r knows of: the streams and graphs
// that were declared to it, and exports. A layer that touches a block as it is freed asks this first.
func UsesOf[P Pointer](r MemoryResource[P], p P) (_ Fence, err error) {
	var all Uses
	LinkTo(r).follow(driver.Addr(p), func(l Link) bool {
		if reporter, ok := l.layer.(UseReporter); ok {
			var f Fence
			f, err = reporter.Uses(driver.Addr(p))
			all.AddFence(f)
		}
		_, handsOut := l.layer.(Exporter) // below such a layer are the uses of its whole chunk
		return err == nil && !handsOut
	})
	return joinFences(all.fences), err
}
