package metal

import (
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/metal/internal/objc"
)

// Queue returns a stream's MTLCommandQueue, which is valid until the stream is closed. Stream 0 is the default one.
// Command buffers taken from it directly are outside the stream's order: use [Encode] for work inside it.
func Queue(dev driver.Device, s driver.Stream) (queue Handle, err error) {
	err = with("Queue", dev, func(d *device) error {
		found, err := d.stream("Queue", s)
		if err == nil {
			queue = Handle(found.queues[0].object.ID)
		}
		return err
	})
	return queue, err
}

// Commit starts the work queued on a stream, and does not wait for it. Recording an event, and so synchronizing,
// commits too.
func Commit(dev driver.Device, s driver.Stream) error {
	d, err := own("Commit", dev)
	if err != nil {
		return err
	}
	return d.onStream("Commit", s, func(s *stream) error {
		d.commit(s)
		return nil
	})
}

// Encode lends f an open MTLCommandBuffer, on a locked thread with an autorelease pool. What f encodes joins the
// stream when f returns nil: after all work queued by then, and before any queued later. If f fails or panics, it is
// dropped. f must end its encoders, and must not commit, enqueue or keep the command buffer.
//
// No one else has the command buffer and no lock is held meanwhile, so f may use the stream and the device freely.
func Encode(dev driver.Device, s driver.Stream, f func(commandBuffer Handle) error) error {
	d, err := own("Encode", dev)
	if err != nil {
		return err
	}
	if f == nil {
		return fail("Encode", nil, "the function is nil")
	}
	var lent, awaited *batch
	err = d.onStream("Encode", s, func(s *stream) (err error) {
		lent, err = d.lend(s)
		return err
	})
	if err != nil {
		return err
	}
	defer func() {
		if lent != nil {
			d.drop(lent)
		}
	}()
	if err := d.Do(func() error { return f(Handle(lent.object.ID)) }); err != nil {
		return err
	}
	err = d.working("Encode", func() error {
		if err := d.join(lent); err != nil {
			return err
		}
		awaited, lent = d.queued(lent, opEncode, 0, 0), nil
		return nil
	})
	if err != nil {
		return err
	}
	return d.await(opEncode, awaited)
}

// A gate is the event that a batch lent by [Encode] waits for. The lent batch's wait must be encoded before its place
// on the timeline is known, so it cannot name a value of the timeline. Instead, the batch that turns out to precede the
// lent one signals the gate.
type gate struct {
	event objc.Object
	value uintptr
}

func (d *device) lend(s *stream) (*batch, error) {
	b, err := d.newBatch(s)
	if err != nil {
		return nil, err
	}
	if idle := len(d.gates); idle > 0 {
		b.gate, d.gates = d.gates[idle-1], d.gates[:idle-1]
	} else {
		event, err := d.create("newSharedEvent")
		if err != nil {
			b.release()
			return nil, err
		}
		b.gate = &gate{event: event}
	}
	b.gate.value++
	b.await(b.gate.event, b.gate.value)
	return b, nil
}

// join makes a lent batch its stream's open one.
func (d *device) join(lent *batch) error {
	s := lent.stream
	if s.closed {
		return fail("Encode", driver.ErrClosed, "the stream was closed meanwhile")
	}
	if lent.object.Int("status") != statusNotEnqueued {
		return fail("Encode", nil, "the function committed or enqueued the command buffer")
	}
	before, err := d.openBatch(s)
	if err != nil {
		return err
	}
	before.signal(lent.gate.event, lent.gate.value)
	d.commit(s)
	s.open = lent
	return nil
}

// drop discards a lent batch, even if the device has been closed. It opens the gate in case the user committed it.
func (d *device) drop(lent *batch) {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer d.objc.Push().Pop()
	lent.gate.event.Send("setSignaledValue:", lent.gate.value)
	lent.gate.event.Release()
	lent.release()
}
