// Package mlp writes a small ONNX model, so that tests and examples need no model file.
package mlp

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/gpumr/gpumr/contrib/internal/onnxfile"
)

// The model's one input and one output. Each is float32, with a row for each item of a batch of any size.
const (
	Input       = "features"
	InputWidth  = 64
	Output      = "scores"
	OutputWidth = 16
)

// Model returns two perceptrons with hidden layers of the given widths, which read the same input and whose results are
// added. A runtime can run the two side by side. The weights are random, and the same each time.
func Model(hidden ...int) []byte {
	g := graph{random: rand.New(rand.NewPCG(1, 2))}
	widths := slices.Concat([]int{InputWidth}, hidden, []int{OutputWidth})
	g.AddInput(Input, onnxfile.Float32, onnxfile.Batch, InputWidth)
	g.AddOutput(Output, onnxfile.Float32, onnxfile.Batch, OutputWidth)
	g.apply("Add", Output, g.perceptron("left", widths), g.perceptron("right", widths))
	return g.Model()
}

// The methods of a graph add to it, and return the name of what they have added.
type graph struct {
	onnxfile.Graph
	random *rand.Rand
}

func (g *graph) perceptron(name string, widths []int) string {
	value := Input
	for i := 1; i < len(widths); i++ {
		layer := fmt.Sprint(name, i)
		weights, bias := g.weights(layer+".weights", widths[i-1], widths[i]), g.weights(layer+".bias", widths[i])
		if value = g.apply("Gemm", layer+".sum", value, weights, bias); i < len(widths)-1 {
			value = g.apply("Relu", layer+".active", value)
		}
	}
	return value
}

func (g *graph) apply(operator, output string, inputs ...string) string {
	g.AddNode(onnxfile.Node{Operator: operator, Inputs: inputs, Outputs: []string{output}})
	return output
}

func (g *graph) weights(name string, shape ...int) string {
	count := 1
	for _, length := range shape {
		count *= length
	}
	var elements []byte
	for range count {
		weight := g.random.NormFloat64() / math.Sqrt(float64(shape[0]))
		elements = binary.LittleEndian.AppendUint32(elements, math.Float32bits(float32(weight)))
	}
	g.AddWeights(name, onnxfile.Float32, elements, shape...)
	return name
}
