package trace_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpumr/gpumr/mr/trace"
	"github.com/gpumr/gpumr/mr/trace/internal/report"
)

// holderName returns the function and place of a holder's call site, if it has one.
func (r reported) holderName(rank int) string {
	if len(r.Holders[rank].Frames) == 0 {
		return ""
	}
	site := r.Frames[r.Holders[rank].Frames[0]]
	return site.Function + " " + site.Place
}

func TestReportRanksHoldersByWhatTheyHoldAtThePeakOrTheEnd(t *testing.T) {
	tr := allLive(trace.Event{Size: 30}, trace.Event{Size: 50, Label: 1}, trace.Event{Size: 30}, trace.Event{Size: 1})
	tr.Labels = []string{"", "weights", "later"}
	tr.Events = append(tr.Events,
		trace.Event{Action: trace.Free, Size: 50, Slot: 1, Stream: trace.NilStream},
		trace.Event{Size: 49, Slot: 1, Label: 2, Stream: trace.NilStream})
	data := reportOn(t, tr)
	assert.Equal(t, []report.Holder{
		{Sized: true, Size: 30, Callee: -1},
		{Label: "weights", Callee: -1},
		{Label: "later", Callee: -1},
		{Sized: true, Size: 1, Callee: -1},
	}, data.Holders)
	assert.Equal(t, column{0, 1, 0, 3, 2}, data.Blocks.Holder)
	assert.True(t, data.Allocators[0].Map.MadeUp)
}

func TestReportNamesAHolderForTheFrameNearestTheProgram(t *testing.T) {
	// Each stack is "function file" pairs, innermost first. The holder is named for the frame with a star.
	for _, stack := range []string{
		"*torch::unwind::unwind() ??",
		"torch::unwind::unwind() ?? *at::native::mm() Blas.cpp",
		"at::native::mm() Blas.cpp *torch::autograd::generated::MmBackward0::apply() ??",

		"f /p/torch/.venv/lib/python3.12/site-packages/torch/nn/functional.py *f /p/torch/model.py f /p/torch/train.py",
		"f /usr/lib/python3/dist-packages/transformers/llama.py f /usr/lib/python3.12/copy.py *f /p/einops/torch/a.py",
		"f /tmp/torchinductor_ada/ab/cd.py f <eval_with_key>.7 *f <ipython-input-3-ab>",
		`f C:\torch\.venv\Lib\site-packages\torch\_ops.py f C:\Python312\Lib\copy.py *f C:\torch\lib\model.py`,
		`f D:\conda\envs\a\Lib\site-packages\peft\lora.py f D:\conda\envs\a\Lib\copy.py *f D:\Lib\torch\model.py`,
		"f /src/pytorch/torch/nn/functional.py f /src/pytorch/torch/nn/modules/module.py *f /src/torch/model.py",
		"f /v/site-packages/torch/_ops.py *f /v/site-packages/vllm/qwen.py f /v/site-packages/vllm/cli.py",

		"example.com/nn.New /go/pkg/mod/example.com/nn@v1.2.3/nn.go *example.com/torch.Load /p/torch/load.go",
		`example.com/nn.New C:\cache\example.com\nn@v0.0.0-2026-ab\nn.go *main.load C:\vendor\main.go`,
		"gopkg.in/nn%2ev2.New /p/vendor/gopkg.in/nn.v2/nn.go *example.com/p.Load /vendor/p/load.go",
		"io.Copy /usr/local/go/src/io/io.go sync.(*Once).Do sync/once.go *app/io.Load /srv/src/app/io/load.go",
		"example.com/nn.New example.com/nn@v1.2.3/nn.go *main.main /go/pkg/mod/example.com/tool@v1.0.0/main.go",
		"github.com/gpumr/gpumr/contrib/arrowmr.New /p/gpumr/contrib/arrowmr/allocator.go *app.Load /p/app/load.go",
		"*github.com/gpumr/gpumr/contrib/examples/onnx.Load /p/gpumr/contrib/examples/onnx/a.go main.main /p/main.go",
		"*github.com/gpumr/gpumr/mr/pool.TestA /p/gpumr/mr/pool/a_test.go main.main /p/main.go",
	} {
		tr, want := allLive(trace.Event{Size: 1, Stack: 1}), int32(0)
		tr.Stacks = [][]int32{nil, nil}
		for words := strings.Fields(stack); len(words) > 0; words = words[2:] {
			index := int32(len(tr.Frames))
			function, starred := strings.CutPrefix(words[0], "*")
			if starred {
				want = index
			}
			tr.Frames = append(tr.Frames, trace.Frame{Function: function, File: words[1]})
			tr.Stacks[1] = append(tr.Stacks[1], index)
		}
		assert.Equal(t, want, reportOn(t, tr).Holders[0].Frames[0], stack)
	}
}

func TestReportTellsTheCallersOfOneHelperApart(t *testing.T) {
	const helper, load, leak, torch, model = 0, 1, 2, 3, 4
	tr := allLive(trace.Event{Size: 90, Stack: 1}, trace.Event{Size: 9, Stack: 2}, trace.Event{Size: 9, Stack: 3},
		trace.Event{Size: 1, Stack: 4})
	tr.Frames = []trace.Frame{
		{File: "util.py"}, {File: "load.py"}, {File: "leak.py"},
		{File: "/site-packages/torch/_ops.py"}, {File: "/site-packages/timm/vit.py"},
	}
	tr.Stacks = [][]int32{nil, {helper, load}, {helper, leak}, {torch, helper, leak, torch, leak}, {model, helper, leak}}
	assert.Equal(t, []report.Holder{
		{Frames: []int32{helper, load}, Callee: -1},
		{Frames: []int32{helper, leak}, Callee: -1},
		{Frames: []int32{helper, leak}, Callee: model},
	}, reportOn(t, tr).Holders)
}

func TestReportJoinsLabelsThatDifferOnlyInTheirNumbers(t *testing.T) {
	labels := []string{"", "step 9", "step 10", "fp16", "fp32", "layer 3"}
	tr := allLive(make([]trace.Event, len(labels)-1)...)
	tr.Labels = labels
	for i := range tr.Events {
		tr.Events[i].Label = int32(i + 1)
	}
	var names []string
	for _, holder := range reportOn(t, tr).Holders {
		names = append(names, holder.Label)
	}
	assert.Equal(t, []string{"step #", "fp16", "fp32", "layer 3"}, names)
}

func TestReportMergesTheSmallestOfVeryManyHolders(t *testing.T) {
	t.Parallel()
	blocks := make([]trace.Event, 1003)
	for i := range blocks {
		blocks[i].Size = int64(i + 1)
	}
	data := reportOn(t, allLive(blocks...))
	assert.Equal(t, []report.Holder{{Label: "other holders", Callee: -1}}, data.Holders[1000:])
	assert.Equal(t, column{1000, 1000, 1000, 999}, data.Blocks.Holder[:4])
}
