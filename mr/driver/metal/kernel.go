package metal

import (
	_ "embed"
	"unsafe"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver/metal/internal/objc"
)

//go:embed bytes.metal
var kernelSource string

const (
	groupThreads = 64 // two SIMD groups, which every pipeline allows
	maxGroups    = 4096
)

// A job is the kernels' argument, laid out as in their source.
type job struct{ dst, src, size, stride, pattern int }

// kernel returns a pipeline, compiling it on first use.
func (d *device) kernel(function string) (objc.Object, error) {
	if pipeline, ok := d.kernels[function]; ok {
		return pipeline, nil
	}
	var cause uintptr
	failed := func(call string) (objc.Object, error) {
		return objc.Object{}, fail(call, nil, "cannot build %s: %s",
			function, d.objc.Wrap(cause).Text("localizedDescription"))
	}
	const compile, link = "newLibraryWithSource:options:error:", "newComputePipelineStateWithFunction:error:"
	library := d.object.Object(compile, d.objc.String(kernelSource).ID, 0, uintptr(unsafe.Pointer(&cause)))
	if library.IsNil() {
		return failed(compile)
	}
	defer library.Release()
	entry := library.Object("newFunctionWithName:", d.objc.String(function).ID)
	if entry.IsNil() {
		return failed("newFunctionWithName:")
	}
	defer entry.Release()
	pipeline := d.object.Object(link, entry.ID, uintptr(unsafe.Pointer(&cause)))
	if pipeline.IsNil() {
		return failed(link)
	}
	d.kernels[function] = pipeline
	return pipeline, nil
}

// dispatch encodes a kernel. Buffers are bound at their starts and the job has the offsets, which need no alignment.
func (d *device) dispatch(b *batch, function string, j job, buffers ...*buffer) error {
	groups := groupsFor(j.size)
	j.stride = groups * groupThreads
	return d.encodeKernel(b, function, raw.Bytes([]job{j}), groups, buffers...)
}

// groupsFor returns the thread groups that hold some threads, or as many as a dispatch may have.
func groupsFor(threads int) int { return min((threads+groupThreads-1)/groupThreads, maxGroups) }

func (d *device) encodeKernel(b *batch, function string, argument []byte, groups int, buffers ...*buffer) error {
	pipeline, err := d.kernel(function)
	if err != nil {
		return err
	}
	return b.encode("computeCommandEncoder", func(encoder objc.Object) {
		encoder.Send("setComputePipelineState:", pipeline.ID)
		encoder.Send("setBytes:length:atIndex:", uintptr(unsafe.Pointer(&argument[0])), uintptr(len(argument)), 0)
		for i, each := range buffers {
			encoder.Send("setBuffer:offset:atIndex:", each.object.ID, 0, uintptr(1+i))
		}
		encoder.SendTriples("dispatchThreadgroups:threadsPerThreadgroup:",
			objc.Triple{uintptr(groups), 1, 1}, objc.Triple{groupThreads, 1, 1})
	})
}
