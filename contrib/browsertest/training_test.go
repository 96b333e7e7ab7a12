package browsertest

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/trace"
)

// A training makes up a PyTorch run. Its project is in a folder named torch. Weights, activations and the leak all come
// from one helper, and the first two each outweigh the leak.
type training struct {
	steps     int // the run fails in the step after these
	leak      int // MiB that each step keeps
	leakFrom  int // the first step that keeps anything
	lastBatch int // how many times as large as the others the batch of the failing step is

	trace.Trace
	reusable map[int64][]uint64 // freed addresses, by size
	reserved int64
}

const (
	project  = "/srv/torch/"
	packages = project + ".venv/lib/python3.12/site-packages/"
	layers   = 12
)

func frame(function, file string, line int) []trace.Frame {
	return []trace.Frame{{Function: function, File: file, Line: line}}
}

var (
	allocator = slices.Concat(frame("c10::cuda::CUDACachingAllocator::malloc(int, unsigned long)", "??", 0),
		frame("at::native::empty_cuda(c10::ArrayRef<long>)", "??", 0))
	moduleCall = slices.Concat(frame("_call_impl", packages+"torch/nn/modules/module.py", 1750),
		frame("_wrapped_call_impl", packages+"torch/nn/modules/module.py", 1739))
	helper = slices.Concat(allocator, frame("__torch_function__", packages+"torch/utils/_device.py", 104),
		frame("new_buffer", project+"lm/tensors.py", 12))
	linear = slices.Concat(allocator, frame("forward", packages+"torch/nn/modules/linear.py", 125), moduleCall)

	leakStack = slices.Concat(helper, frame("remember_hidden", project+"lm/metrics.py", 31), inStep(66))
)

func inMain(line int) []trace.Frame {
	return slices.Concat(frame("main", project+"train.py", line), frame("_run_code", "/usr/lib/python3.12/runpy.py", 88))
}

func inStep(line int) []trace.Frame {
	return slices.Concat(frame("train_step", project+"train.py", line),
		slices.Repeat(moduleCall, 30), inMain(121)) // as deep as wrappers make a real stack
}

func inLayer(function string, line int) []trace.Frame {
	return slices.Concat(frame(function, project+"lm/model.py", line), moduleCall, inStep(61))
}

// snapshot returns the run as it is read from a PyTorch snapshot.
func (r training) snapshot(t *testing.T) *trace.Trace {
	r.Trace = trace.Trace{HasAddresses: true, Streams: []uint64{0}, Stacks: [][]int32{nil}}
	r.reusable = map[int64][]uint64{}
	r.run()
	var file bytes.Buffer
	require.NoError(t, r.Write(t.Context(), &file, trace.PyTorchSnapshot))
	read, err := trace.Read(t.Context(), &file, trace.ReadOptions{Name: "train.pickle"})
	require.NoError(t, err)
	read.Reserved = r.Reserved // a trace that is filled in by hand has no segments to write
	return read
}

func (r *training) run() {
	weights := r.stack(helper, frame("load_weights", project+"lm/checkpoint.py", 44), inMain(102))
	scores, attention := r.stack(allocator, inLayer("attend", 48)), r.stack(helper, inLayer("attend", 52))
	feedForward, leak := r.stack(linear, inLayer("feed_forward", 71)), r.stack(leakStack)
	gradients := r.stack(allocator, frame("torch::autograd::generated::MmBackward0::apply()", "??", 0))
	optimizer := r.stack(allocator, frame("_init_group", packages+"torch/optim/adam.py", 175), inStep(72))
	for range layers {
		r.allocate(256, weights)
	}
	for step := 0; ; step++ {
		batch := 1
		if step == r.steps {
			batch = max(1, r.lastBatch)
		}
		var saved, toFree []trace.Event
		for layer := range layers {
			if step == r.steps && layer == layers-2 {
				r.add(trace.Event{Action: trace.Fail, Size: int64(batch) * 512 * mib, Stack: scores})
				return
			}
			scratch := r.allocate(batch*512, scores)
			saved = append(saved, r.allocate(batch*64, attention), r.allocate(batch*320, feedForward))
			r.free(scratch)
		}
		if r.leak > 0 && step >= r.leakFrom {
			r.allocate(r.leak, leak)
		}
		for _, activation := range slices.Backward(saved) {
			toFree = append(toFree, r.allocate(64, gradients))
			r.free(activation)
		}
		for i := 0; step == 0 && i < 2*layers; i++ {
			r.allocate(256, optimizer)
		}
		r.free(toFree...)
	}
}

func (r *training) stack(parts ...[]trace.Frame) int32 {
	var stack []int32
	for _, f := range slices.Concat(parts...) {
		if !slices.Contains(r.Frames, f) {
			r.Frames = append(r.Frames, f)
		}
		stack = append(stack, int32(slices.Index(r.Frames, f)))
	}
	r.Stacks = append(r.Stacks, stack)
	return int32(len(r.Stacks) - 1)
}

func (r *training) add(e trace.Event) {
	e.Time = time.Duration(len(r.Events)) * 10 * time.Millisecond
	r.Events = append(r.Events, e)
}

func (r *training) allocate(mebibytes int, stack int32) trace.Event {
	e := trace.Event{Size: int64(mebibytes) * mib, Stack: stack, Slot: int32(r.Slots)}
	if free := r.reusable[e.Size]; len(free) > 0 {
		e.Addr, r.reusable[e.Size] = free[0], free[1:]
	} else {
		e.Addr, r.reserved = uint64(base+r.reserved), r.reserved+e.Size
		r.Reserved = append(r.Reserved, trace.Level{Event: len(r.Events), Bytes: r.reserved})
	}
	r.Slots++
	r.add(e)
	return e
}

func (r *training) free(blocks ...trace.Event) {
	for _, e := range blocks {
		e.Action, r.reusable[e.Size] = trace.Free, append(r.reusable[e.Size], e.Addr)
		r.add(e)
	}
}
