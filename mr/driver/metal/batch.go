package metal

import (
	"cmp"
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/metal/internal/objc"
)

// MTLCommandBufferStatus.
const (
	statusNotEnqueued = 0
	statusCompleted   = 4
	statusError       = 5
)

// A batch is a command buffer. Events keep it after it has finished, when only done and endTime still hold.
type batch struct {
	object     objc.Object
	stream     *stream
	queue      *queue
	value      uintptr // of the timeline, once this has run
	operations int
	gate       *gate
	intervals  []interval
	timed      bool

	done    bool
	endTime float64 // in seconds, if timed
}

// newBatch returns an empty command buffer, which has no place in the stream's order yet.
func (d *device) newBatch(s *stream) (*batch, error) {
	if d.pollStream(s); d.lost != nil {
		return nil, d.lost
	}
	q, err := d.queueWithRoom(s)
	if err != nil {
		return nil, err
	}
	object := q.object.Object("commandBuffer").Retain()
	if object.IsNil() {
		return nil, fail("commandBuffer", driver.ErrOutOfMemory, "Metal returned nil")
	}
	q.taken++
	return &batch{object: object, stream: s, queue: q}, nil
}

// openBatch returns the command buffer for the stream's next command.
func (d *device) openBatch(s *stream) (*batch, error) {
	if s.open == nil {
		b, err := d.newBatch(s)
		if err != nil {
			return nil, err
		}
		if s.last != nil && !s.last.done {
			b.await(s.timeline, s.last.value)
		}
		s.open = b
	}
	return s.open, nil
}

func (b *batch) await(event objc.Object, value uintptr) {
	b.object.Send("encodeWaitForEvent:value:", event.ID, value)
}

func (b *batch) signal(event objc.Object, value uintptr) {
	b.object.Send("encodeSignalEvent:value:", event.ID, value)
}

func (b *batch) release() {
	b.object.Release()
	b.queue.taken--
}

// commit starts the open batch, if there is one. A lost device drops it.
func (d *device) commit(s *stream) {
	b := s.open
	if s.open = nil; b == nil {
		return
	}
	if d.lost != nil {
		d.finish(b)
		return
	}
	b.value = 1
	if s.last != nil {
		b.value += s.last.value
	}
	b.signal(s.timeline, b.value)
	b.object.Send("commit")
	s.last, s.committed = b, append(s.committed, b)
	if !slices.Contains(d.busy, s) {
		d.busy = append(d.busy, s)
	}
}

// poll retires finished batches. It looks at every stream, since any may have failed while others wait for it.
func (d *device) poll() {
	for _, s := range d.busy {
		d.pollStream(s)
	}
	d.busy = slices.DeleteFunc(d.busy, func(s *stream) bool { return len(s.committed) == 0 })
}

func (d *device) pollStream(s *stream) {
	for len(s.committed) > 0 {
		b := s.committed[0]
		switch b.object.Int("status") {
		case statusCompleted:
			if b.timed {
				b.endTime = b.object.Float("GPUEndTime")
			}
		case statusError:
			d.lose(b.object.Object("error"))
		default:
			return
		}
		d.retire(s)
	}
}

// retire lets go of the stream's oldest committed batch.
func (d *device) retire(s *stream) {
	d.finish(s.committed[0])
	s.committed[0] = nil
	s.committed = s.committed[1:]
	if s.closed && len(s.committed) == 0 {
		s.release()
	}
}

func (d *device) finish(b *batch) {
	b.release()
	if b.gate != nil {
		d.gates = append(d.gates, b.gate)
	}
	d.trace.end(b.intervals)
	b.done, b.gate, b.intervals = true, nil, nil
}

// lose gives up on the device. Whatever the cause, commands were skipped and memory is not what later ones expect.
func (d *device) lose(cause objc.Object) {
	if d.lost != nil {
		return
	}
	d.lost = &driver.Error{
		Backend: name,
		Call:    "command buffer",
		Code:    cause.Int("code"),
		Text:    cmp.Or(cause.Text("localizedDescription"), "it failed"),
		Err:     driver.ErrDeviceLost,
	}
	// A failed batch may never signal, and those behind it would hold their buffers for ever.
	for _, s := range d.busy {
		for _, b := range s.committed {
			if b.gate != nil {
				b.gate.event.Send("setSignaledValue:", b.gate.value)
			}
			s.timeline.Send("setSignaledValue:", s.last.value)
		}
	}
}
