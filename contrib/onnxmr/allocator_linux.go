package onnxmr

// #include "glue_linux.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"unsafe"

	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/mr"
)

// An Allocator is the one that ONNX Runtime's environment has for host memory. It is safe for concurrent use.
type Allocator struct{ source *cmr.Allocator }

var (
	registration sync.Mutex // guards registered, and the runtime's own record of it
	registered   *Allocator
)

var errNoOptions = errors.New("onnxmr: the session options are nil, and a session with none keeps its own arena")

// Use has every session that is made with the given options take its host memory from r: its weights, its intermediate
// tensors and the outputs that it allocates. The runtime must be initialized. It has one such allocator at a time, so
// give further options to [Allocator.Configure].
//
// The runtime then caches nothing itself, so r is best a pool or a stack on one. A refusal fails the run, except for
// scratch that an operator takes inside a parallel loop. The runtime would not survive a failure there, so such a block
// comes from C's heap if r refuses it.
func Use[P mr.HostPointer](r mr.MemoryResource[P], sessions *ort.SessionOptions, opts cmr.Options) (*Allocator, error) {
	if sessions == nil {
		return nil, errNoOptions
	}
	source, err := cmr.New(r, opts)
	if err != nil {
		return nil, err
	}
	a := &Allocator{source}
	if dev := cmp.Or(opts.Device, mr.DeviceOf(r)); P(0).Kind() == mr.ManagedMemory && dev.Info().ExclusiveManaged {
		err := fmt.Errorf("onnxmr: %w: on %v the CPU cannot touch managed memory while kernels run; use pinned memory",
			mr.ErrUnsupported, dev)
		return nil, errors.Join(err, a.Close())
	}
	if err := a.register(opts.WaitForRoom > 0); err != nil {
		return nil, errors.Join(fmt.Errorf("onnxmr: %w", err), a.Close())
	}
	if err := a.Configure(sessions); err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

func (a *Allocator) register(waitsForRoom bool) error {
	registration.Lock()
	defer registration.Unlock()
	if !ort.IsInitialized() {
		return ort.NotInitializedError
	}
	if registered != nil {
		return errors.New("the runtime has an allocator from Use already: close that, or call its Configure")
	}
	source, err := cmr.Struct[C.gpumr_allocator](a.source)
	if err != nil {
		return err
	}
	runtime, err := findRuntime()
	if err != nil {
		return err
	}
	// This is never freed, since a session calls it for as long as it lives, and nothing tells of its end.
	allocator := C.gpumr_new_runtime_allocator(runtime, source, C.bool(waitsForRoom))
	if allocator == nil {
		return errors.New("the host has no memory left to describe the allocator")
	}
	if err := callWith(ort.RegisterAllocator, allocator); err != nil {
		return err
	}
	registered = a
	return nil
}

// callWith calls a function that takes a pointer to a C type which its package does not export.
func callWith[T any](f func(*T) error, p unsafe.Pointer) error { return f((*T)(p)) }

// Configure has the sessions that are made with further options use the allocator too.
func (a *Allocator) Configure(sessions *ort.SessionOptions) error {
	if sessions == nil {
		return errNoOptions
	}
	return sessions.AddSessionConfigEntry("session.use_env_allocators", "1")
}

// Explain is [cmr.Allocator.Explain], for the error of a session's Run or of making a session. The binding passes on
// only the text of a refusal, and this makes it match [mr.ErrOutOfMemory] again.
func (a *Allocator) Explain(err error) error { return a.source.Explain(err) }

// Close takes the allocator from the runtime, so that later sessions have their own arenas again. Destroy its sessions
// first. If any is left, its blocks are reported: it can no longer run, but can still be destroyed. It is repeatable.
func (a *Allocator) Close() error { return errors.Join(a.unregister(), a.source.Close()) }

func (a *Allocator) unregister() error {
	registration.Lock()
	defer registration.Unlock()
	if registered != a {
		return nil
	}
	registered = nil
	if !ort.IsInitialized() { // the environment has gone, and its record with it
		return nil
	}
	hostMemory, err := ort.GetMemoryInfo()
	if err == nil {
		err = ort.UnregisterAllocator(hostMemory)
	}
	if err != nil {
		return fmt.Errorf("onnxmr: %w", err)
	}
	return nil
}
