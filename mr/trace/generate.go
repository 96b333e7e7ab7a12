package trace

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// Both workloads run a transformer of this shape. It is small enough for a GPU of 8 GiB.
const (
	modelLayers = 12
	modelWidth  = 1024
	modelHeads  = 16
	vocabulary  = 32000
	halfBytes   = 2
	floatBytes  = 4
)

// GenerateTraining returns a made-up trace of so many steps of training a transformer on one stream. Each batch has a
// length of its own; activations pile up in the forward pass and go in the backward one. It is the same every time.
func GenerateTraining(steps int) *Trace {
	g := newGenerator("training")
	stream := g.stream(1)
	g.loadWeights(stream)
	for step := range steps {
		g.trainOneBatch(stream, 256+g.rand.IntN(257))
		for _, n := range slices.Repeat(layerWeights, modelLayers) {
			if step == 0 {
				g.allocate("optimizer state", n*floatBytes, stream)
				g.allocate("optimizer state", n*floatBytes, stream)
			}
			g.free(stream, g.allocate("scratch", n*floatBytes, stream))
		}
	}
	return g.finish()
}

// GenerateServing returns a made-up trace of serving so many requests to a transformer on four streams. Prompts and
// answers vary widely in length, each request's cache grows as it runs, and a fifth stream sends the answers and
// frees them. It is the same every time.
func GenerateServing(requests int) *Trace {
	const workers, batch, growth = 4, 24, 128
	type request struct {
		stream       int32
		tokens, last int
		cache        []int32 // a slot for each layer
	}
	g := newGenerator("serving")
	g.loadWeights(g.stream(1))
	sender := g.stream(workers + 1)
	var running []*request
	for started := 0; started < requests || len(running) > 0; {
		if started < requests && len(running) < batch {
			r := &request{stream: g.stream(uint64(1 + started%workers)), tokens: g.length(32, 2048)}
			r.last = r.tokens + g.length(16, 1024)
			r.cache = g.extend(nil, r.tokens, r.tokens, r.stream)
			running, started = append(running, r), started+1
			continue
		}
		i := g.rand.IntN(len(running))
		r := running[i]
		if more := min(growth, r.last-r.tokens); more > 0 {
			r.tokens += more
			r.cache = g.extend(r.cache, r.tokens, more, r.stream)
			continue
		}
		answer := g.allocate("answer", r.tokens*floatBytes, r.stream)
		g.free(r.stream, r.cache...)
		g.free(sender, answer)
		running = slices.Delete(running, i, i+1)
	}
	return g.finish()
}

// layerWeights has the number of elements in each weight of a layer: attention, the two feed-forward ones, two norms.
var layerWeights = []int{
	3 * modelWidth * modelWidth, modelWidth * modelWidth, 4 * modelWidth * modelWidth, 4 * modelWidth * modelWidth,
	modelWidth, modelWidth,
}

type generator struct {
	*builder
	rand *rand.Rand
}

func newGenerator(name string) generator {
	return generator{newBuilder(name, ""), rand.New(rand.NewPCG(1, 2))}
}

const generatedTick = 20 * time.Microsecond

func (g generator) allocate(label string, size int, stream int32) (slot int32) {
	return g.begin(Event{Size: int64(size), Stream: stream, Label: g.labels.id(label), Time: g.next()})
}

func (g generator) free(stream int32, slots ...int32) {
	for _, slot := range slots {
		g.end(slot, Event{Stream: stream, Time: g.next()})
	}
}

func (g generator) next() time.Duration { return time.Duration(g.len()) * generatedTick }

// length draws a number of tokens. Each doubling is as likely as the next.
func (g generator) length(least, most float64) int {
	return int(least * math.Pow(most/least, g.rand.Float64()))
}

func (g generator) loadWeights(stream int32) {
	g.allocate("weights", vocabulary*modelWidth*halfBytes, stream)
	for _, n := range slices.Repeat(layerWeights, modelLayers) {
		g.allocate("weights", n*halfBytes, stream)
	}
}

func (g generator) trainOneBatch(stream int32, length int) {
	const sequences = 8
	hidden := sequences * length * modelWidth * halfBytes
	scores := sequences * modelHeads * length * length * halfBytes
	var saved [modelLayers][]int32
	for layer := range saved {
		for _, size := range []int{hidden, sequences * length * floatBytes, 3 * hidden, scores, hidden, 4 * hidden} {
			scratch := g.allocate("scratch", size, stream)
			saved[layer] = append(saved[layer], g.allocate("activations", size, stream))
			g.free(stream, scratch)
		}
	}
	flowing := g.allocate("logits", sequences*length*vocabulary*floatBytes, stream)
	var gradients []int32
	for _, activations := range slices.Backward(saved[:]) {
		for i, activation := range slices.Backward(activations) {
			next := g.allocate("gradients", int(g.blocks[activation].Size), stream)
			gradients = append(gradients, g.allocate("gradients", layerWeights[i]*halfBytes, stream))
			g.free(stream, flowing, activation)
			flowing = next
		}
	}
	g.free(stream, append(gradients, flowing)...)
}

// extend runs the last few of so many tokens through the model, and moves each layer's cache to a block for them all.
func (g generator) extend(old []int32, tokens, few int, stream int32) (cache []int32) {
	for layer := range modelLayers {
		hidden := g.allocate("activations", 4*few*modelWidth*halfBytes, stream)
		cache = append(cache, g.allocate("key-value cache", 2*tokens*modelWidth*halfBytes, stream))
		if old != nil {
			g.free(stream, old[layer])
		}
		g.free(stream, g.allocate("attention scores", modelHeads*few*tokens*halfBytes, stream), hidden)
	}
	g.free(stream, g.allocate("logits", vocabulary*floatBytes, stream))
	return cache
}
