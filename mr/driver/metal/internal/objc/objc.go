// Package objc sends Objective-C messages without cgo. Unlike purego/objc it builds on every system and takes the
// runtime as a library, so the code that runs on a Mac can be tested against a stand-in elsewhere.
package objc

import (
	"errors"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver/internal/dl"
)

// A Runtime is a loaded Objective-C runtime.
type Runtime struct {
	msgSend, registerName, getClass, poolPush, poolPop uintptr

	sendFloat func(receiver, selector uintptr) float64 // SyscallN cannot see a floating-point result
	selectors sync.Map                                 // name to SEL
}

// Load opens the runtime at path.
func Load(path string) (*Runtime, error) {
	library, err := dl.Open(path)
	if err != nil {
		return nil, err
	}
	find := func(name string) uintptr {
		symbol, missing := library.Symbol(name)
		err = errors.Join(err, missing)
		return symbol
	}
	r := &Runtime{
		msgSend:      find("objc_msgSend"),
		registerName: find("sel_registerName"),
		getClass:     find("objc_getClass"),
		poolPush:     find("objc_autoreleasePoolPush"),
		poolPop:      find("objc_autoreleasePoolPop"),
	}
	if err != nil {
		return nil, err
	}
	sendFloat, err := library.Symbol("objc_msgSend_fpret")
	if err != nil {
		sendFloat = r.msgSend // arm64 has no separate entry
	}
	purego.RegisterFunc(&r.sendFloat, sendFloat)
	return r, nil
}

// A Pool is an open autorelease pool.
type Pool struct {
	runtime *Runtime
	token   uintptr
}

// Push opens an autorelease pool. A pool belongs to a thread, so the goroutine stays on its own until Pop.
func (r *Runtime) Push() Pool {
	runtime.LockOSThread()
	token, _, _ := purego.SyscallN(r.poolPush)
	return Pool{r, token}
}

// Pop releases what was autoreleased since Push.
func (p Pool) Pop() {
	purego.SyscallN(p.runtime.poolPop, p.token)
	runtime.UnlockOSThread()
}

// Wrap returns the object at an address. It does not retain it.
func (r *Runtime) Wrap(id uintptr) Object { return Object{r, id} }

// Class returns a class, which is nil if no loaded library has it.
func (r *Runtime) Class(name string) Object {
	id, _, _ := purego.SyscallN(r.getClass, uintptr(cString(name)))
	return r.Wrap(id)
}

// String returns an autoreleased NSString.
func (r *Runtime) String(text string) Object {
	return r.Class("NSString").Object("stringWithUTF8String:", uintptr(cString(text)))
}

func (r *Runtime) selector(name string) uintptr {
	if known, ok := r.selectors.Load(name); ok {
		return known.(uintptr)
	}
	selector, _, _ := purego.SyscallN(r.registerName, uintptr(cString(name)))
	r.selectors.Store(name, selector)
	return selector
}

func cString(text string) unsafe.Pointer { return unsafe.Pointer(unsafe.StringData(text + "\x00")) }

// An Object is an Objective-C object. The zero value is nil, which answers every message with zero.
//
// An argument may point to Go memory only if it is converted to uintptr in the call itself.
type Object struct {
	runtime *Runtime
	ID      uintptr
}

// IsNil reports whether there is no object.
func (o Object) IsNil() bool { return o.ID == 0 }

// Send sends a message whose arguments and result are integers or pointers.
//
//go:uintptrescapes
func (o Object) Send(selector string, args ...uintptr) uintptr {
	if o.IsNil() {
		return 0
	}
	words := append(make([]uintptr, 0, 2+len(args)), o.ID, o.runtime.selector(selector))
	result, _, _ := purego.SyscallN(o.runtime.msgSend, append(words, args...)...)
	return result
}

// Object sends a message that returns an object.
//
//go:uintptrescapes
func (o Object) Object(selector string, args ...uintptr) Object {
	return o.runtime.Wrap(o.Send(selector, args...))
}

// Int reads an NSInteger or NSUInteger property.
func (o Object) Int(selector string) int { return int(o.Send(selector)) }

// Bool reads a BOOL property, of which only the low byte is defined.
func (o Object) Bool(selector string) bool { return byte(o.Send(selector)) != 0 }

// Float reads a double property.
func (o Object) Float(selector string) float64 {
	if o.IsNil() {
		return 0
	}
	return o.runtime.sendFloat(o.ID, o.runtime.selector(selector))
}

// Text reads an NSString property.
func (o Object) Text(selector string) string {
	start := o.Object(selector).Send("UTF8String")
	length := 0
	for start != 0 && *(*byte)(raw.Pointer(start + uintptr(length))) != 0 {
		length++
	}
	return string(raw.Slice[byte](start, length))
}

// Responds reports whether the object has a method. Sending one that it lacks aborts the process.
func (o Object) Responds(selector string) bool {
	return !o.IsNil() && byte(o.Send("respondsToSelector:", o.runtime.selector(selector))) != 0
}

// A Triple is a struct of three words, such as MTLSize or NSOperatingSystemVersion.
type Triple [3]uintptr

// SendTriples sends a message whose arguments are all triples, passed by value.
func (o Object) SendTriples(selector string, triples ...Triple) uintptr {
	var words []uintptr
	if runtime.GOARCH == "amd64" {
		// They go on the stack, which SyscallN reaches once the four remaining registers are filled.
		words = make([]uintptr, 4)
		for _, triple := range triples {
			words = append(words, triple[:]...)
		}
		return o.Send(selector, words...)
	}
	// On arm64 each goes as a pointer to a copy. Pinning puts that on the heap, where it cannot move.
	var pinner runtime.Pinner
	defer pinner.Unpin()
	for _, triple := range triples {
		pinner.Pin(&triple)
		words = append(words, uintptr(unsafe.Pointer(&triple)))
	}
	return o.Send(selector, words...)
}

// Retain keeps an object beyond its autorelease pool, until Release.
func (o Object) Retain() Object { return o.Object("retain") }

// Release gives up an object that was retained, or came from a method whose name starts with "new".
func (o Object) Release() { o.Send("release") }
