package gpuapi

import (
	"errors"
	"runtime"
	"sync"
	"unsafe"

	"github.com/gpumr/gpumr/mr/driver"
)

const maxArguments = 8

// A thread makes the calls of one operation. The current context and the capture mode belong to the OS thread, so the
// goroutine is locked to it meanwhile, and both are put back at the end.
//
// All that C reads or writes through a pointer is a field here. A thread lives on the heap, which never moves; the
// address of a local variable would go stale, with no warning, when the stack grew.
type thread struct {
	lib     *library
	context *context // nil when the calls need none

	switched   bool    // the context or device must be put back
	homeDevice uintptr // the device to put back, for a vendor without contexts
	relaxed    bool    // mode must be put back
	mode       uint32

	args    [maxArguments]uintptr
	results [3]uintptr // a 32-bit result fills the low half
	scratch scratch
}

// scratch holds the arguments that are more than a word.
type scratch struct {
	text     [256]byte
	uuid     [16]byte
	token    driver.Token
	page     allocProp
	pool     poolProps
	access   accessDesc
	facts    pointerFacts
	copy     copy2D
	copyPeer copy3DPeer
	queries  [2]int32
	pointers [2]uintptr
}

var threads = sync.Pool{New: func() any { return new(thread) }}

// run makes calls that need no context.
func (l *library) run(calls func(*thread) error) error { return l.runIn(nil, calls) }

// runIn makes calls with c current. It restores the OS thread even if they panic.
func (l *library) runIn(c *context, calls func(*thread) error) error {
	runtime.LockOSThread()
	t := threads.Get().(*thread)
	t.lib, t.context, t.switched, t.relaxed = l, c, false, false
	defer t.leave()
	if c != nil {
		if err := t.enter(c); err != nil {
			return err
		}
	}
	return calls(t)
}

func (t *thread) enter(c *context) (err error) {
	if t.lib.contexts {
		err = t.call(contextPush, uintptr(c.handle))
	} else {
		if t.homeDevice, err = t.get(getDevice); err != nil || int(t.homeDevice) == c.ordinal {
			return err
		}
		err = t.call(setDevice, uintptr(c.ordinal))
	}
	t.switched = err == nil
	return err
}

// leave restores the OS thread's capture mode and context. It reports no error: the operation has happened, and its
// caller must learn of what it made.
func (t *thread) leave() {
	var modeErr, contextErr error
	if t.relaxed {
		previous := t.mode
		modeErr = tryTwice(func() error { t.mode = previous; return t.call(captureMode, address(&t.mode)) })
	}
	if t.switched {
		contextErr = tryTwice(func() error {
			if t.lib.contexts {
				return t.call(contextPop, t.out(0))
			}
			return t.call(setDevice, t.homeDevice)
		})
	}
	threads.Put(t)
	// A thread that could not be restored stays locked, so it ends with this goroutine and no other inherits it.
	if modeErr == nil && contextErr == nil {
		runtime.UnlockOSThread()
	}
}

// tryTwice runs a step that must not be skipped and is safe to repeat. If the step fails and the device is not lost,
// tryTwice runs it once more.
func tryTwice(step func() error) error {
	err := step()
	if err == nil || errors.Is(err, driver.ErrDeviceLost) {
		return err
	}
	return step()
}

// call makes one driver call.
func (t *thread) call(f *function, args ...uintptr) error {
	result, err := t.try(f, args)
	if err != nil {
		return err
	}
	return t.check(f, result)
}

// cleanUp makes a call that releases an object which the caller has never seen. The caller could not repeat the call
// after a failure, so cleanUp tries twice.
func (t *thread) cleanUp(f *function, args ...uintptr) error {
	return tryTwice(func() error { return t.call(f, args...) })
}

// get calls a function whose first argument, left out of args, points to its one result.
func (t *thread) get(f *function, args ...uintptr) (uintptr, error) {
	all := append(append(make([]uintptr, 0, maxArguments), t.out(0)), args...)
	return t.result(t.call(f, all...))
}

// query calls a function that answers "not yet" with a code.
func (t *thread) query(f *function, handle uintptr) (ready bool, err error) {
	result, err := t.try(f, []uintptr{handle})
	if err != nil || result == codeNotReady {
		return false, err
	}
	return result == codeSuccess, t.check(f, result)
}

// open calls a function that takes a token by value, and returns its one result.
func (t *thread) open(f *function, token driver.Token, flags uint32) (uintptr, error) {
	if err := t.prepare(f); err != nil {
		return 0, err
	}
	return t.result(t.check(f, ccallWithHandle(t.lib.entries[f.index], t.out(0), ipcHandle{token}, flags)))
}

func (t *thread) try(f *function, args []uintptr) (code, error) {
	if len(args) != f.arity {
		return 0, t.lib.refuse(t.lib.symbol(f), nil, "takes %d arguments, not %d", f.arity, len(args))
	}
	if err := t.prepare(f); err != nil {
		return 0, err
	}
	return ccall(t.lib.entries[f.index], t.args[:copy(t.args[:], args)]), nil
}

// prepare does what f's traits ask for.
func (t *thread) prepare(f *function) error {
	traits, lacks := f.traits, t.lib.lacks
	if t.context != nil {
		if lost := t.context.lost.Load(); lost != nil && traits&always == 0 {
			return lost
		}
		lacks = t.context.lacks
	}
	if traits&lacks != 0 {
		return t.lib.refuse(t.lib.symbol(f), driver.ErrUnsupported, "not supported by this device, driver or system")
	}
	if traits&relax != 0 && !t.relaxed {
		t.mode = captureRelaxed
		if err := t.call(captureMode, address(&t.mode)); err != nil {
			return err
		}
		t.relaxed = true
	}
	return nil
}

// check turns a code into an error, and latches one that has killed the context.
func (t *thread) check(f *function, result code) error {
	if result == codeSuccess {
		return nil
	}
	meaning := t.lib.failure(result)
	err := &driver.Error{
		Backend: t.lib.name, Call: t.lib.symbol(f), Code: int(result), Text: meaning.text, Err: meaning.err,
	}
	if t.context == nil {
		return err
	}
	if errors.Is(err, driver.ErrNoDevice) {
		err.Err = nil // the device is open, so it exists
	}
	if result == codeNotReady && f.traits&commits != 0 && t.context.info.Overcommits {
		err.Err = driver.ErrOutOfMemory // so WSL answers when it cannot make memory resident
	}
	if errors.Is(err, driver.ErrDeviceLost) {
		t.context.lost.CompareAndSwap(nil, err)
	}
	return err
}

// out clears a result and returns its address.
func (t *thread) out(i int) uintptr {
	t.results[i] = 0
	return address(&t.results[i])
}

// result returns the first result. A failed call may have written junk there.
func (t *thread) result(err error) (uintptr, error) {
	if err != nil {
		return 0, err
	}
	return t.results[0], nil
}

// address is only for a thread's fields and for pinned memory.
func address[T any](field *T) uintptr { return uintptr(unsafe.Pointer(field)) }
