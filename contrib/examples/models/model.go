package main

// Copies stand in for kernels. The weights have a row for each token, which is a byte. For each token of the prompt,
// a graph turns its row into a row of the request's cache, and the answer is the checksum of that cache.

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/transfer"
)

const (
	vocabulary = 256
	inputRow   = vocabulary
	outputRow  = vocabulary + 1
	allRows    = vocabulary + 2

	page = 2 << 20 // a cache grows by whole pages
)

// cacheBudget is for all the requests of a model whose weights have the given size.
func cacheBudget(weights int) int { return max(weights/4, 4*page) }

var errLongPrompt = errors.New("the prompt is too long")

type config struct {
	name, path string
	drop       bool // it sleeps without a backup
}

type buffer = *mr.Buffer[byte, device.Ptr]

type model struct {
	shared *models.Model
	pool   *pool.Pool[device.Ptr] // all that is in it sleeps and wakes together
	pinned mr.MemoryResource[pinned.Ptr]
	caches *adapt.Budget
	stream *mr.Stream
	file   *os.File
	width  int // of a row

	tensors buffer     // the weights, and then the graph's input and output
	graph   *mr.Graph  // captured once: a wake puts every block back at its address
	mu      sync.Mutex // keeps the input and the output for one step at a time
}

func (m *model) open(dev *mr.Device, manager *models.Manager, c config) (err error) {
	if m.file, err = os.Open(c.path); err != nil {
		return err
	}
	info, err := m.file.Stat()
	if err != nil {
		return err
	}
	if m.width = int(info.Size()) / vocabulary; m.width < 2 {
		return fmt.Errorf("%s is too short to hold weights", c.path)
	}
	if m.caches, err = adapt.NewBudget(cacheBudget(int(info.Size())), adapt.BudgetOptions{Name: c.name}); err != nil {
		return err
	}
	if m.stream, err = dev.NewStream(); err != nil {
		return err
	}
	if m.pool, err = pool.NewPaged(dev, pool.Options{}); err != nil {
		return err
	}
	opts := models.Options{Load: m.load, Backup: m.pinned}
	if c.drop {
		opts = models.Options{Load: m.load, Reload: m.readWeights}
	}
	m.shared, err = manager.Add(c.name, m.pool, opts)
	return err
}

// load runs before the first request, and again if it has failed.
func (m *model) load(ctx context.Context) (err error) {
	if m.tensors == nil {
		if m.tensors, err = mr.MakeContext[byte](ctx, m.pool, allRows*m.width, m.stream); err != nil {
			return err
		}
	}
	if err := m.readWeights(ctx); err != nil {
		return err
	}
	m.graph, err = m.stream.Capture(func() error {
		// The output is the input moved along by a byte, and then the first weight.
		in, out := inputRow*m.width, outputRow*m.width
		return errors.Join(m.copy(m.tensors, out, in+1, m.width-1), m.copy(m.tensors, out+m.width-1, 0, 1))
	})
	return err
}

func (m *model) readWeights(ctx context.Context) error {
	weights, err := m.tensors.Slice(0, vocabulary*m.width)
	if err != nil {
		return err
	}
	return transfer.Load(ctx, weights, m.file, 0, m.stream, transfer.Options{Pinned: m.pinned})
}

func (m *model) infer(ctx context.Context, prompt []byte) (answer uint32, err error) {
	if longest := m.caches.Stats().Limit / page * page / m.width; len(prompt) > longest { // so it wakes no model
		return 0, fmt.Errorf("%w: model %q takes %d bytes", errLongPrompt, m.shared.Name(), longest)
	}
	err = m.shared.Do(ctx, func(ctx context.Context) (err error) {
		answer, err = m.generate(ctx, prompt)
		return err
	})
	return answer, err
}

func (m *model) generate(ctx context.Context, prompt []byte) (uint32, error) {
	// The budget admits the request, so that requests of one model cannot run each other out of memory half way.
	most := len(prompt) * m.width
	request, err := m.caches.Reserve(ctx, (most+page-1)/page*page)
	if err != nil {
		return 0, err
	}
	defer request.Close()
	cache, err := mr.MakeGrowable[byte](ctx, adapt.Charge(m.pool, request), 0, most, m.stream)
	if err != nil {
		return 0, err
	}
	defer cache.Free()

	for _, token := range prompt {
		if err := cache.Resize(ctx, cache.Len()+m.width, m.stream); err != nil {
			return 0, err
		}
		if err := m.step(token, cache); err != nil {
			return 0, err
		}
	}
	rows := make([]byte, cache.Len())
	err = cache.Download(ctx, rows, m.stream)
	return crc32.ChecksumIEEE(rows), err
}

// step queues the work for one token, which writes the last row of the cache.
func (m *model) step(token byte, cache buffer) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return errors.Join(
		m.copy(m.tensors, inputRow*m.width, int(token)*m.width, m.width),
		m.graph.Launch(m.stream),
		m.copy(cache, cache.Len()-m.width, outputRow*m.width, m.width),
	)
}

// copy queues a copy of n bytes from the tensors.
func (m *model) copy(dst buffer, to, from, n int) error {
	target, err := dst.Slice(to, to+n)
	if err != nil {
		return err
	}
	source, err := m.tensors.Slice(from, from+n)
	if err != nil {
		return err
	}
	return mr.Copy(target, source, m.stream)
}

// Close works whether the model is awake or asleep, once the manager has let go of it.
func (m *model) Close() error {
	if m.file != nil {
		defer m.file.Close()
	}
	if m.pool == nil {
		return nil
	}
	return errors.Join(m.graph.Close(), m.tensors.Free(), m.pool.Close(), m.caches.Close(), m.stream.Close())
}
