package sim

import (
	"cmp"
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
)

// A Fault makes driver calls fail. The zero value fails the next call, once.
//
// A failed call does nothing, except that Close still closes and EndCapture still ends the capture.
// Notify has no error to return, and fails only with Lost.
type Fault struct {
	Call    Call // which calls match
	MinSize int  // if set, only calls about at least so many bytes match
	Nth     int  // which matching call from now on fails; 0 means 1

	Sticky bool // every later matching call fails too
	Lost   bool // the call's device is lost: all its calls fail with [driver.ErrDeviceLost]

	// Err is what the error matches. Nil means [driver.ErrOutOfMemory] for the calls that take memory or addresses,
	// and no sentinel for the others.
	Err error
}

type armedFault struct {
	Fault
	matched int
}

// Inject arms a fault, and returns a function that clears it and brings a lost device back.
func (g *GPU) Inject(f Fault) (clear func()) {
	f.Nth = max(f.Nth, 1)
	armed := &armedFault{Fault: f}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.faults = append(g.faults, armed)
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.faults = slices.DeleteFunc(g.faults, func(f *armedFault) bool { return f == armed })
		for _, pd := range g.devices {
			if pd.lossFault == armed {
				pd.lossFault = nil
			}
		}
	}
}

// injected returns the fault that the present call meets. The device is nil for a call on the back end.
func (g *GPU) injected(pd *physicalDevice, size int) (err error) {
	for _, f := range g.faults {
		if f.Call != AnyCall && f.Call != g.call || size < f.MinSize {
			continue
		}
		f.matched++
		switch {
		case f.matched < f.Nth || f.matched > f.Nth && !f.Sticky:
		case !f.Lost:
			err = g.refuse(cmp.Or(f.Err, usualFailure(g.call)), "injected fault")
		case pd == nil:
			err = g.refuse(driver.ErrDeviceLost, "injected fault")
		default:
			g.lose(pd, f)
		}
	}
	if pd != nil && pd.lossFault != nil {
		return g.refuse(driver.ErrDeviceLost, "device %d is lost", pd.info.Ordinal)
	}
	return err
}

func usualFailure(c Call) error {
	if c == CallAlloc || c == CallAllocAsync || c == CallNewPage || c == CallReserve {
		return driver.ErrOutOfMemory
	}
	return nil
}

// lose wakes all who wait for the device, so that they ask it and learn of the loss.
func (g *GPU) lose(pd *physicalDevice, f *armedFault) {
	pd.lossFault, pd.wasLost = f, true
	pd.dropImports()
	g.settleLost(pd)
	for m := range g.notices {
		if m.physical == pd {
			g.notify(m)
		}
	}
}
