package onnxmr

// #include "glue_linux.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
)

// CUDAHooks are the three functions with which ONNX Runtime's CUDA provider takes its device memory from another
// allocator. They are tested from C over a fake driver, and have not met the real provider.
//
// They name no stream. The provider that is built into the runtime computes on the default stream when it has hooks,
// and refuses a stream of the user's beside them, so the hooks allocate and free on the default stream. They do not
// suit the CUDA plugin provider, which has streams of its own.
type CUDAHooks struct {
	source    *cmr.Allocator
	functions C.gpumr_hooks
	device    int
}

var (
	hookSets sync.Mutex // guards bound
	bound    [C.GPUMR_HOOK_SETS]*CUDAHooks
)

// NewCUDAHooks returns hooks that allocate from r. A process can have 16 open at a time.
func NewCUDAHooks(r mr.MemoryResource[device.Ptr], opts cmr.Options) (*CUDAHooks, error) {
	source, err := cmr.New(r, opts)
	if err != nil {
		return nil, err
	}
	h := &CUDAHooks{source: source}
	if err := h.bind(cmp.Or(opts.Device, mr.DeviceOf(r))); err != nil {
		return nil, errors.Join(fmt.Errorf("onnxmr: %w", err), source.Close())
	}
	return h, nil
}

func (h *CUDAHooks) bind(dev *mr.Device) error {
	if dev.Backend().Name() != "cuda" {
		return fmt.Errorf("%w: the CUDA provider cannot use the memory of %v", mr.ErrWrongDevice, dev)
	}
	source, err := cmr.Struct[C.gpumr_allocator](h.source)
	if err != nil {
		return err
	}
	hookSets.Lock()
	defer hookSets.Unlock()
	set := slices.Index(bound[:], nil)
	if set < 0 {
		return fmt.Errorf("all %d sets of CUDA hooks are in use: share one among sessions, or close one", len(bound))
	}
	bound[set], h.functions, h.device = h, C.gpumr_bind_hooks(C.int(set), source), dev.Info().Ordinal
	return nil
}

// ProviderOptions returns the provider's options that name the hooks and their device. The runtime's C API of release
// 1.24, and so the binding's CUDAProviderOptions, accepts the hooks but has nowhere to keep them. Check that the
// resource's figures move.
func (h *CUDAHooks) ProviderOptions() map[string]string {
	decimal := func(address C.uintptr_t) string { return strconv.FormatUint(uint64(address), 10) }
	return map[string]string{
		"device_id":                strconv.Itoa(h.device),
		"gpu_external_alloc":       decimal(h.functions.alloc),
		"gpu_external_free":        decimal(h.functions.free),
		"gpu_external_empty_cache": decimal(h.functions.empty_cache),
	}
}

// Err is [cmr.Allocator.Err]. A hook can only answer NULL, so the provider's error does not say why.
func (h *CUDAHooks) Err() error { return h.source.Err() }

// Close is [cmr.Allocator.Close]. Destroy the sessions first: once it finds no block live, the same functions may serve
// other hooks. If it does find some, call it again when they are freed.
func (h *CUDAHooks) Close() error {
	err := h.source.Close()
	hookSets.Lock()
	defer hookSets.Unlock()
	if set := slices.Index(bound[:], h); set >= 0 && !errors.Is(err, mr.ErrLiveBlocks) {
		bound[set] = nil
	}
	return err
}
