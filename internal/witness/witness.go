// Package witness lets package mr tell the simulator's race detector what no driver call shows.
//
// Resources poll fences for their own ends, and mr answers from a counter once a fence has passed. So by driver calls
// alone, a poll that the program never asked for would look like a wait, and a wait that it did ask for might not be
// seen at all.
package witness

import "github.com/gpumr/gpumr/mr/driver"

// A Device is a [driver.Device] that judges the order of work. None of its methods is a driver call.
type Device interface {
	// Stamp returns the work before e's last record, or nil if races are not being detected. From then on, a query of
	// e or a wait for it counts as the program's only if the stamp says so.
	Stamp(e driver.Event) Stamp
	// Synchronized says that the program has waited for the whole device, closed streams included.
	Synchronized()
	// AwaitedUses says that the program has waited for every declared use of the block at addr.
	AwaitedUses(addr driver.Addr)
	// Housekeep runs f, whose driver calls are a resource's own and not the program's.
	Housekeep(f func() error) error
	// NewWatcher returns a watcher for one sub-allocator, or nil if races are not being detected. With scratch, the
	// sub-allocator reuses host-visible memory in stream order.
	NewWatcher(scratch bool) Watcher
}

// A Watcher learns of one sub-allocator's blocks. See mr.BlockWatcher.
type Watcher interface {
	// Resized says that the block at addr has a new size. An allocation is a change from 0, and a free one to 0.
	Resized(addr driver.Addr, from, to int, o Order)
	Adopt(addr driver.Addr, size int)
	Forget(addr driver.Addr, size int)
}

// An Order says what an allocation or a free comes after. The zero value is host order.
type Order struct {
	Device driver.Device
	Stream driver.Stream
	// Closed, if set, reports whether the stream is destroyed or about to be, so that its handle means nothing.
	// It must not call the simulator.
	Closed func() bool
	// After is further work that a free follows.
	After []Stamp
	// Held says that an open graph or an export may use the bytes, whoever has them. Exported says that an export does.
	Held, Exported bool
}

// A Stamp stands for the work before a fence.
type Stamp interface {
	// Awaited says that the program has asked whether the work is complete, and been told so.
	Awaited()
	// Precedes says that the program has made a stream wait for the work.
	Precedes(d driver.Device, s driver.Stream)
	// Covers says that the work is a declared use of the block at addr, which the block's free follows by itself.
	Covers(addr driver.Addr)
}
