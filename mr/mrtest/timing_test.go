package mrtest_test

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// A handover is a buffer that a producer has written, in a run where that work happened to finish early.
type handover struct {
	*require.Assertions
	t                  *testing.T
	dev                *mr.Device
	gpu                *sim.GPU
	producer, consumer *mr.Stream
	buf                *mr.Buffer[byte, device.Ptr]
	written            mr.Fence
}

const oneMiB = 1 << 20

func newHandover(t *testing.T, pooled bool) *handover {
	h := &handover{Assertions: require.New(t), t: t}
	h.dev, h.gpu = mrtest.Device(t)
	h.producer, h.consumer = mrtest.Stream(t, h.dev), mrtest.Stream(t, h.dev)
	r := device.New(h.dev)
	if pooled {
		r = mrtest.Watch(h.pool())
	}
	h.buf = h.make(r, nil)
	h.NoError(h.gpu.Launch(h.producer.Handle(), sim.Kernel{Writes: h.ranges()}))
	var err error
	h.written, err = h.producer.Fence()
	h.NoError(err)
	finishUnseen()
	return h
}

func (h *handover) pool() *pool.Pool[device.Ptr] {
	p, err := pool.New(device.New(h.dev), pool.Options{MaxSize: oneMiB})
	h.NoError(err)
	h.t.Cleanup(func() { h.NoError(p.Close()) })
	return p
}

func (h *handover) make(r mr.MemoryResource[device.Ptr], s *mr.Stream) *mr.Buffer[byte, device.Ptr] {
	buf, err := mr.Make[byte](r, oneMiB, s)
	h.NoError(err)
	h.t.Cleanup(func() {
		h.NoError(h.dev.Synchronize(context.Background()))
		h.NoError(buf.Free())
	})
	return buf
}

func (h *handover) ranges() []sim.Range { return []sim.Range{sim.RangeOf(h.buf.Ptr(), 1)} }

// finishUnseen returns when every stream is idle, which the simulator cannot know that we know. A kernel could not say
// so, since its own stream is still busy when it does.
func finishUnseen() { synctest.Wait() }

// consume reads the buffer, and returns what the simulator has to say.
func (h *handover) consume() error {
	h.NoError(h.gpu.Launch(h.consumer.Handle(), sim.Kernel{Reads: h.ranges()}))
	return h.gpu.TakeErr()
}

// chores are ways in which the library comes to know that the producer's work is complete, unasked.
var chores = map[string]func(h *handover){
	"recycling events": func(h *handover) {
		for range 20 {
			_, err := h.producer.Fence()
			h.NoError(err)
		}
	},
	"closing the stream": func(h *handover) { h.NoError(h.producer.Close()) },
	"freeing another buffer": func(h *handover) {
		other := h.make(h.pool(), h.consumer)
		h.NoError(other.UseOn(h.producer))
		h.NoError(other.Free())
	},
	"a pool collecting frees": func(h *handover) {
		p := h.pool()
		h.NoError(h.make(p, h.producer).Free())
		h.make(p, nil)
	},
	"a pool making one stream wait for another": func(h *handover) {
		p := h.pool()
		defer h.gpu.Hold(h.producer.Handle())()
		h.NoError(h.make(p, h.producer).Free())
		h.make(p, h.consumer)
		h.Equal(1, p.Stats().StreamWaits)
	},
	"closing an adaptor": func(h *handover) {
		ordered := adapt.StreamOrdered(device.New(h.dev))
		h.NoError(h.make(ordered, h.producer).Free())
		h.NoError(ordered.Close())
	},
}

func afterEachChore(t *testing.T, test func(h *handover)) {
	for name, chore := range chores {
		for memory, pooled := range map[string]bool{"plain": false, "pooled": true} {
			t.Run(name+", "+memory, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					h := newHandover(t, pooled)
					chore(h)
					test(h)
				})
			})
		}
	}
}

func TestHousekeepingHidesNoRace(t *testing.T) {
	afterEachChore(t, func(h *handover) { h.ErrorContains(h.consume(), "race on 1 bytes") })
}

func TestHousekeepingHidesNoEarlyFree(t *testing.T) {
	afterEachChore(t, func(h *handover) {
		_ = h.buf.FreeOn(h.consumer) // the driver refuses, and a pool cannot know
		h.ErrorContains(h.gpu.TakeErr(), "write on stream")
	})
}

func TestWaitsCountThoughHousekeepingSawTheWorkFirst(t *testing.T) {
	for name, wait := range map[string]func(h *handover) error{
		"Stream.Synchronize": func(h *handover) error { return h.producer.Synchronize(h.t.Context()) },
		"Device.Synchronize": func(h *handover) error { return h.dev.Synchronize(h.t.Context()) },
		"WaitStream":         func(h *handover) error { return h.consumer.WaitStream(h.producer) },
		"WaitFor":            func(h *handover) error { return h.consumer.WaitFor(h.written) },
		"Fence.Wait":         func(h *handover) error { return h.written.Wait(h.t.Context()) },
		"Fence.Done":         func(h *handover) error { _, err := h.written.Done(); return err },
	} {
		t.Run(name, func(t *testing.T) {
			afterEachChore(t, func(h *handover) {
				h.NoError(wait(h))
				h.NoError(h.consume())
			})
		})
	}
}

func TestBufferIsFreedBehindADeclaredUseThatHousekeepingSaw(t *testing.T) {
	afterEachChore(t, func(h *handover) {
		h.NoError(h.buf.UseOn(h.producer))
		h.NoError(h.buf.FreeOn(h.consumer))
	})
}

func TestAPassedFenceCoversOnlyItsOwnWorkAndCostsNoDriverCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHandover(t, true)
		h.NoError(h.gpu.Launch(h.producer.Handle(), sim.Kernel{Writes: h.ranges()}))
		finishUnseen()
		h.NoError(h.producer.Close())
		calls := h.gpu.Calls()
		h.NoError(h.consumer.WaitFor(h.written))
		h.NoError(h.written.Wait(h.t.Context()))
		h.Equal(calls, h.gpu.Calls())
		h.ErrorContains(h.consume(), "race on 1 bytes")
	})
}
