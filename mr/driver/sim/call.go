package sim

import (
	"errors"
	"fmt"
	"iter"

	"github.com/gpumr/gpumr/mr/driver"
)

// A Call names a method of the interfaces in package driver.
type Call uint8

// The calls. AnyCall stands for all of them.
const (
	AnyCall Call = iota
	CallCount
	CallOpen
	CallActive
	CallPinned
	CallCurrent
	CallAdopt
	CallFreeMemory
	CallAlloc
	CallFree
	CallNewStream
	CallDestroyStream
	CallNewEvent
	CallDestroyEvent
	CallRecord
	CallDone
	CallWait
	CallElapsed
	CallCopy
	CallFill
	CallRead
	CallWrite
	CallDo
	CallClose
	CallCheckStream
	CallNotify
	CallFillWords
	CallAdvise
	CallPrefetch
	CallRegister
	CallUnregister
	CallDeviceAddr
	CallNewPool
	CallDefaultPool
	CallDestroyPool
	CallAllocAsync
	CallFreeAsync
	CallTrimPool
	CallPoolReserved
	CallGranularity
	CallReserve
	CallUnreserve
	CallNewPage
	CallReleasePage
	CallMap
	CallGrant
	CallUnmap
	CallBeginCapture
	CallEndCapture
	CallCapturing
	CallLaunch
	CallDestroyGraph
	CallEnablePeer
	CallCopyPeer
	CallBase
	CallExportMemory
	CallImportMemory
	CallCloseMemory
	CallExportEvent
	CallImportEvent
	CallExportPage
	CallImportPage
	CallAttach
	CallCopyPitched
	CallCopyPeerPitched
	CallReadPitched
	CallWritePitched
	numCalls
)

var callNames = [numCalls]string{
	"any call", "Count", "Open", "Active", "Pinned", "Current", "Adopt", "FreeMemory", "Alloc", "Free",
	"NewStream", "DestroyStream", "NewEvent", "DestroyEvent", "Record", "Done", "Wait", "Elapsed", "Copy", "Fill",
	"Read", "Write", "Do", "Close", "CheckStream", "Notify", "FillWords", "Advise", "Prefetch", "Register",
	"Unregister", "DeviceAddr", "NewPool", "DefaultPool", "DestroyPool", "AllocAsync", "FreeAsync", "TrimPool",
	"PoolReserved", "Granularity", "Reserve", "Unreserve", "NewPage", "ReleasePage", "Map", "Grant", "Unmap",
	"BeginCapture", "EndCapture", "Capturing", "Launch", "DestroyGraph", "EnablePeer", "CopyPeer", "Base",
	"ExportMemory", "ImportMemory", "CloseMemory", "ExportEvent", "ImportEvent", "ExportPage", "ImportPage",
	"Attach", "CopyPitched", "CopyPeerPitched", "ReadPitched", "WritePitched",
}

// String returns the method's name.
func (c Call) String() string {
	if c >= numCalls {
		return fmt.Sprintf("Call(%d)", uint8(c))
	}
	return callNames[c]
}

// Calls returns the number of driver calls so far, failed ones included.
func (g *GPU) Calls() int { return g.CallsTo(AnyCall) }

// CallsTo returns how often one call has been made.
func (g *GPU) CallsTo(c Call) int {
	if c >= numCalls {
		return 0
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.counts[c]
}

// CallsByName returns the name of each call that has been made, with how often. Each range over it reads the counts
// afresh, all at one moment.
func (g *GPU) CallsByName() iter.Seq2[string, int] {
	return func(yield func(string, int) bool) {
		g.mu.Lock()
		counts := g.counts
		g.mu.Unlock()
		for c := AnyCall + 1; c < numCalls; c++ {
			if counts[c] > 0 && !yield(callNames[c], counts[c]) {
				return
			}
		}
	}
}

// begin counts a call. Until the lock is released, errors bear its name.
func (g *GPU) begin(c Call) {
	g.call = c
	g.counts[c]++
	g.counts[AnyCall]++
}

// serveGPU serves a call on the back end, under the lock.
func serveGPU[T any](g *GPU, c Call, serve func() (T, error)) (none T, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.begin(c)
	if g.invalid != nil {
		return none, g.invalid
	}
	if err := g.injected(nil, 0); err != nil {
		return none, err
	}
	return serve()
}

// serveValue is device.serve for a call with a result.
func serveValue[T any](d *device, c Call, size int, serve func() (T, error)) (result T, err error) {
	err = d.serve(c, size, func() (err error) {
		result, err = serve()
		return err
	})
	return result, err
}

// serve serves a call on a device, under the lock. The size is what [Fault.MinSize] looks at.
func (d *device) serve(c Call, size int, serve func() error) error {
	g := d.gpu
	g.mu.Lock()
	defer g.mu.Unlock()
	g.begin(c)
	if d.closed || d.physical.references == 0 {
		return g.misuse(driver.ErrClosed, "device %d is closed", d.physical.info.Ordinal)
	}
	fault := g.injected(d.physical, size)
	if fault == nil {
		return serve()
	}
	if c == CallClose {
		return errors.Join(fault, serve())
	}
	return fault
}
