package onnxmr

// #cgo CFLAGS: -fexceptions -I${SRCDIR}/../cmr
// #cgo LDFLAGS: -ldl
// #include "glue_linux.h"
import "C"

import (
	"errors"
	"fmt"
	"reflect"

	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumr/gpumr/contrib/internal/onnxfile"
	"github.com/gpumr/gpumr/mr"
)

// findRuntime looks up the runtime that the binding has loaded, and learns its parallel loops, as loops_linux.c
// explains.
func findRuntime() (*C.gpumr_runtime, error) {
	runtime := new(C.gpumr_runtime)
	if !C.gpumr_find_runtime(runtime) {
		return nil, fmt.Errorf("%w: the runtime is not libonnxruntime.so.1 over libstdc++.so.6", mr.ErrUnsupported)
	}
	// A session shares out the steps of a loop in one of two ways, each with a function of its own.
	for _, dynamicBlockBase := range []string{"0", "4"} {
		if err := runProbe(runtime, dynamicBlockBase); err != nil {
			return nil, fmt.Errorf("learning the runtime's parallel loops: %w", err)
		}
	}
	if runtime.loop_function_count == 0 {
		return nil, fmt.Errorf("%w: the runtime's stack cannot be walked, so no refusal is safe", mr.ErrUnsupported)
	}
	return runtime, nil
}

func runProbe(runtime *C.gpumr_runtime, dynamicBlockBase string) error {
	options, err := ort.NewSessionOptions()
	if err != nil {
		return err
	}
	defer options.Destroy()
	err = errors.Join(options.SetIntraOpNumThreads(2),
		options.AddSessionConfigEntry("session.dynamic_block_base", dynamicBlockBase))
	if err != nil {
		return err
	}
	// The binding has no call to add an operator. Its struct holds nothing but the C pointer.
	probe := C.gpumr_add_probe(runtime, reflect.ValueOf(*options).Field(0).UnsafePointer())
	if probe == nil {
		return errors.New("the runtime has refused the probe's operator")
	}
	defer C.gpumr_release_probe(probe, runtime)

	var g onnxfile.Graph
	g.AddInput("in", onnxfile.Float32, 1)
	g.AddOutput("out", onnxfile.Float32, 1)
	g.AddNode(onnxfile.Node{Operator: "gpumr:Probe", Inputs: []string{"in"}, Outputs: []string{"out"}})
	unused, err := ort.NewEmptyTensor[float32](ort.NewShape(1))
	if err != nil {
		return err
	}
	defer unused.Destroy()
	values := []ort.Value{unused}
	session, err := ort.NewAdvancedSessionWithONNXData(g.Model(), []string{"in"}, []string{"out"},
		values, values, options)
	if err != nil {
		return err
	}
	defer session.Destroy()
	return session.Run()
}
