// Package witness lets package mr tell the simulator's race detector what no driver call shows.
//
// mr polls fences for its own ends, and answers from a counter once one has passed. So by driver calls alone, a poll
// that nobody asked for would look like a wait, and a wait that somebody did ask for might not be seen at all.
package witness

import "github.com/gpumr/gpumr/mr/driver"

// A Device is a [driver.Device] that judges the order of work. None of its methods is a driver call.
type Device interface {
	// Stamp returns the work before e's last record, or nil if races are not being detected. From then on, finding
	// e complete is no wait by the program.
	Stamp(e driver.Event) Stamp
	// Synchronized says that the caller has waited for the whole device, closed streams included.
	Synchronized()
}

// A Stamp stands for the work before a fence. Its methods are called once that is known to be complete.
type Stamp interface {
	// Awaited says that the caller has asked, and been told so.
	Awaited()
	// Precedes stands in for a wait by a stream, which there is no need to queue.
	Precedes(d driver.Device, s driver.Stream)
	// Covers says that the buffer at addr was declared to be used by the work, so that its free need not wait again.
	Covers(addr driver.Addr)
}
