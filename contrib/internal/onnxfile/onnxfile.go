// Package onnxfile writes small ONNX models. The numbers of its fields are those of onnx.proto.
package onnxfile

import (
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
)

// An ElementType is the type of a tensor's elements.
type ElementType int

// The types that our models use.
const (
	Float32 ElementType = 1
	Int32   ElementType = 6
	Float16 ElementType = 10
)

// A Graph is a model under construction. The zero Graph is empty.
type Graph struct {
	fields  message
	domains map[string]bool // of its operators, other than the standard one
}

// A Node applies an operator. One that is not standard is named with its domain, as in "com.microsoft:Attention".
type Node struct {
	Operator        string
	Inputs, Outputs []string
	Attributes      map[string]int
}

// AddNode adds a node, after those that produce its inputs.
func (g *Graph) AddNode(n Node) {
	var node message
	for _, input := range n.Inputs {
		node = node.text(1, input)
	}
	for _, output := range n.Outputs {
		node = node.text(2, output)
	}
	if domain, operator, found := strings.Cut(n.Operator, ":"); found {
		if g.domains == nil {
			g.domains = map[string]bool{}
		}
		node, n.Operator, g.domains[domain] = node.text(7, domain), operator, true
	}
	for _, name := range slices.Sorted(maps.Keys(n.Attributes)) {
		const integer = 2
		node = node.message(5, message{}.text(1, name).number(3, n.Attributes[name]).number(20, integer))
	}
	g.fields = g.fields.message(1, node.text(4, n.Operator))
}

// AddWeights adds a constant tensor, whose elements are little-endian.
func (g *Graph) AddWeights(name string, t ElementType, elements []byte, shape ...int) {
	var tensor message
	for _, length := range shape {
		tensor = tensor.number(1, length)
	}
	g.fields = g.fields.message(5, tensor.number(2, int(t)).text(8, name).message(9, elements))
}

// Batch stands in a shape for the size of the batch, which each run chooses.
const Batch = -1

// AddInput declares an input. With no shape, it may have any.
func (g *Graph) AddInput(name string, t ElementType, shape ...int) {
	g.fields = g.fields.message(11, valueInfo(name, t, shape))
}

// AddOutput is AddInput for an output.
func (g *Graph) AddOutput(name string, t ElementType, shape ...int) {
	g.fields = g.fields.message(12, valueInfo(name, t, shape))
}

func valueInfo(name string, t ElementType, shape []int) message {
	var dimensions message
	for _, length := range shape {
		if length == Batch {
			dimensions = dimensions.message(1, message{}.text(2, "batch"))
		} else {
			dimensions = dimensions.message(1, message{}.number(1, length))
		}
	}
	tensor := message{}.number(1, int(t))
	if dimensions != nil {
		tensor = tensor.message(2, dimensions)
	}
	return message{}.text(1, name).message(2, message{}.message(1, tensor))
}

// Model returns the contents of the model's file.
func (g *Graph) Model() []byte {
	const formatVersion, standardOperators = 8, 17
	model := message{}.number(1, formatVersion).message(7, g.fields.text(2, "model"))
	model = model.message(8, message{}.number(2, standardOperators))
	for _, domain := range slices.Sorted(maps.Keys(g.domains)) {
		model = model.message(8, message{}.text(1, domain).number(2, 1))
	}
	return model
}

// A message is a protocol buffer. Its methods append a field.
type message []byte

func (m message) number(field protowire.Number, value int) message {
	return protowire.AppendVarint(protowire.AppendTag(m, field, protowire.VarintType), uint64(value))
}

func (m message) message(field protowire.Number, value message) message {
	return protowire.AppendBytes(protowire.AppendTag(m, field, protowire.BytesType), value)
}

func (m message) text(field protowire.Number, value string) message {
	return m.message(field, message(value))
}
