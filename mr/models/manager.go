// Package models lets several models share a GPU that cannot hold them all at once.
//
// Each model has a paged pool of its own, and is added to the device's [Manager]. A request takes a hold on its model,
// which wakes the model and keeps it awake. When the device is full and no pool has idle memory to give, models that
// allow it and that nobody holds sleep, the least recently used first. If the room can only come from models that are
// held, the request waits its turn.
package models

// One lock guards a manager and all its models, and is never held while a pool or a user's function is called.
// queue.go serves the requests that must wait, and reclaim.go puts models to sleep.

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pinned"
)

// Memory is where one model lives: a paged pool, or a caching allocator that is backed by pages. While the model is in
// a manager, use its memory only under a hold or in the functions of its [Options], and leave Sleep and Wake to the
// manager.
type Memory interface {
	mr.MemoryResource[device.Ptr]
	Sleep(ctx context.Context, backup mr.MemoryResource[pinned.Ptr]) error
	Wake(ctx context.Context) error
	Asleep() bool
}

// Options are the options of [Manager.Add]. A model with neither Backup nor Reload never sleeps.
type Options struct {
	// Backup lets the model sleep, with its contents in this resource. One model's backup is made before the next one's
	// is freed, so a resource that they share needs room for both. On an integrated device a backup frees memory only
	// if it comes from a pool that has the room already, so there a model with Reload is dropped instead.
	Backup mr.MemoryResource[pinned.Ptr]
	// Reload lets the model sleep with its contents dropped: always if there is no Backup, and otherwise when that is
	// full. After such a sleep the blocks are in place but zero, and Reload must fill them before any hold is granted.
	Reload func(ctx context.Context) error
	// Load, if set, allocates and fills the model before its first hold. Like a wake, it waits its turn for room.
	//
	// Load and Reload run on another goroutine, with a context that ends when nobody waits for the model any more. If
	// one finds the device full, it is called again once other models have made room. Any other failure goes to the
	// requests that wait, and the next request calls it again. It cannot count on what a failed call wrote.
	Load func(ctx context.Context) error
}

// A Manager decides which of a device's models are awake. A device needs only one.
type Manager struct {
	dev             *mr.Device
	removeReclaimer func()

	mu      sync.Mutex // guards the fields below, and those of the models
	closed  bool
	models  []*Model
	changed chan struct{} // closed at the next change of state; nil unless someone waits for that
	clock   uint64        // orders the uses of models
	events  uint64        // the sum of the models' events, those of removed ones included

	queue          list.List // of *waiter, in order of arrival
	serving        bool      // the goroutine that serves the queue is running
	turn           *turn     // what that goroutine works on
	exclusiveHolds int       // while there are any, no other request is admitted
	reclaiming     bool      // a caller is putting models to sleep
	releases       int       // of holds, each of which may have freed memory
	sleeps         int       // of all the models
}

// New returns a manager for the models of a device. Close it when it is no longer needed.
func New(dev *mr.Device) (*Manager, error) {
	if dev.Closed() {
		return nil, fmt.Errorf("the device is nil or %w", mr.ErrClosed)
	}
	g := &Manager{dev: dev}
	g.removeReclaimer = dev.AddReclaimer(&mr.Reclaimer{Spare: g.spare, Reclaim: g.reclaim, LastResort: true})
	return g, nil
}

// Add adds a model, whose name appears in errors. If it has Reload and its memory is asleep, it is taken to have been
// dropped. A model that may sleep needs memory that can, or the error matches [mr.ErrUnsupported].
func (g *Manager) Add(name string, memory Memory, opts Options) (*Model, error) {
	if value := reflect.ValueOf(memory); memory == nil || value.Kind() == reflect.Pointer && value.IsNil() {
		return nil, fmt.Errorf("model %q has no memory", name)
	}
	if dev := mr.DeviceOf(memory); !g.dev.Same(dev) {
		return nil, fmt.Errorf("%w: model %q is on %v, and its manager on %v", mr.ErrWrongDevice, name, dev, g.dev)
	}
	if _, ok := mr.StatsOf(memory); !ok {
		return nil, fmt.Errorf("%w: the memory of model %q keeps no statistics", mr.ErrUnsupported, name)
	}
	m := &Model{manager: g, name: name, memory: memory, opts: opts, unloaded: opts.Load != nil}
	m.stats.Asleep = memory.Asleep()
	m.stats.Dropped = m.stats.Asleep && opts.Reload != nil
	if g.dev.Info().Integrated && opts.Reload != nil { // a new backup there takes as much of the device as it frees
		m.opts.Backup = nil
	}
	if (opts.Backup != nil || opts.Reload != nil) && !m.stats.Asleep {
		// Waking what is awake does nothing, unless it could never have slept.
		if err := memory.Wake(context.Background()); err != nil {
			return nil, fmt.Errorf("model %q cannot sleep: %w", name, err)
		}
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return nil, fmt.Errorf("the manager of model %q is %w", name, mr.ErrClosed)
	}
	for _, other := range g.models {
		if other.name == name {
			return nil, fmt.Errorf("there is a model %q already", name)
		}
		if mr.Equal[device.Ptr](other.memory, memory) {
			return nil, fmt.Errorf("model %q has the memory of model %q, and would sleep with it", name, other.name)
		}
	}
	m.touch()
	g.models = append(g.models, m)
	return m, nil
}

// Close removes every model. Requests that wait fail with [mr.ErrClosed], and a wake or a load is cancelled and waited
// for. Holds are not waited for: they are reported in the error, and stay valid. Close leaves the models' memory as it
// is, awake or asleep, for its owner to close. It is repeatable.
func (g *Manager) Close() (err error) {
	g.mu.Lock()
	wasClosed, models := g.closed, slices.Clone(g.models)
	g.closed = true
	for _, m := range models {
		m.shut()
	}
	_ = g.await(context.Background(), func() bool { return !g.serving && !g.reclaiming })
	for _, m := range models {
		if m.stats.Holds > 0 {
			err = errors.Join(err, fmt.Errorf("model %q was closed with %d holds", m.name, m.stats.Holds))
		}
	}
	g.models = nil
	g.mu.Unlock()
	if !wasClosed {
		g.removeReclaimer()
	}
	return err
}

// await blocks until done reports true, or ctx ends. The caller holds mu, which is released meanwhile.
func (g *Manager) await(ctx context.Context, done func() bool) error {
	for !done() {
		if err := ctx.Err(); err != nil {
			return err
		}
		if g.changed == nil {
			g.changed = make(chan struct{})
		}
		changed := g.changed
		g.unlocked(func() {
			select {
			case <-changed:
			case <-ctx.Done():
			}
		})
	}
	return nil
}

// broadcast has every caller of await look again. The caller holds mu.
func (g *Manager) broadcast() {
	if g.changed != nil {
		close(g.changed)
		g.changed = nil
	}
}

// unlocked runs f with mu released. The caller holds mu.
func (g *Manager) unlocked(f func()) {
	g.mu.Unlock()
	defer g.mu.Lock()
	f()
}
