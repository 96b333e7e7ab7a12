//go:build cgo

package dlpack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/gpumr/gpumr/mr"
)

// A Tensor is another library's tensor, which Go owns until Close.
type Tensor[T any, P mr.Pointer] struct {
	// View reaches from the lowest element to the highest, with any gaps between them. Like a buffer's, it keeps track
	// of its copies and fills and of [mr.View.UseOn], and its operations fail after Close.
	View mr.View[T, P]
	// Layout says how the tensor lies in the view. It has every field filled in.
	Layout Layout

	buffer  *mr.Buffer[T, P]
	release func() error // has the free follow the producer's stream
}

// Import takes over a tensor, whose elements are of type T and lie in memory of P's kind on dev. That may be nil for
// plain host memory. The producer has made the contents ready for work on s, or for anyone if s is nil. If s is a
// wrapper, its owner must not destroy the stream before [Tensor.Close].
//
// After an error the tensor is still the caller's, who can try another type, or call [Versioned.Delete].
func Import[T any, P mr.Pointer](dev *mr.Device, t *Versioned, s *mr.Stream) (*Tensor[T, P], error) {
	return adopt[T, P](dev, t, s)
}

// ImportUnversioned is [Import] for a producer that gives the older form.
func ImportUnversioned[T any, P mr.Pointer](dev *mr.Device, t *Unversioned, s *mr.Stream) (*Tensor[T, P], error) {
	return adopt[T, P](dev, t, s)
}

// A managed is a tensor in either form.
type managed interface {
	describe() (description, error)
	Delete()
}

func adopt[T any, P mr.Pointer](dev *mr.Device, t managed, s *mr.Stream) (_ *Tensor[T, P], err error) {
	defer prefixError(&err)
	d, err := t.describe()
	if err != nil {
		return nil, err
	}
	kind, storage := P(0).Kind(), reflect.TypeFor[T]()
	err = cmp.Or(d.device.checkIs(kind, dev), d.Type.checkStorage(storage), dev.Accepts(kind, s))
	if err != nil {
		return nil, err
	}
	low, high, err := d.resolve()
	if err != nil {
		return nil, err
	}
	elementSize := d.Type.bits() / 8
	length := (high - low) * elementSize / int(storage.Size())
	memory := &producersMemory[P]{dev: dev, deleter: func() {}}
	if d.Offset = -low; length > 0 {
		if memory.start = P(d.first) - P(d.Offset*elementSize); memory.start > P(d.first) {
			return nil, fmt.Errorf("%w: the tensor at %#x reaches below address 0", mr.ErrInvalidPointer, d.first)
		}
	}
	if _, err := mr.ViewOf[T](dev, memory.start, length); err != nil { // the address is NULL or misaligned
		return nil, err
	}
	tensor := &Tensor[T, P]{Layout: d.Layout}
	if tensor.buffer, err = mr.Make[T](memory, length, nil); err != nil {
		return nil, err
	}
	if err := tensor.follow(s); err != nil {
		return nil, errors.Join(err, tensor.Close())
	}
	memory.deleter = t.Delete // only now is the tensor ours
	return tensor, nil
}

// follow makes the producer's stream a use of the buffer, with both the work that it has now and that at Close.
func (t *Tensor[T, P]) follow(s *mr.Stream) (err error) {
	if t.View, err = t.buffer.Slice(0, t.buffer.Len()); err != nil {
		return err
	}
	if t.release, err = t.View.Retain(context.Background(), s); err != nil {
		return err
	}
	return t.View.UseOn(s)
}

// Close gives the tensor back to its producer, as [mr.Buffer.Free] frees a buffer: behind the work on the stream that
// it was imported on, and all that its view knows of. It does not wait, unless the device is closed. If that work is
// unfinished, another goroutine calls the deleter after it, and closing the tensor's device waits for that. It is
// repeatable.
func (t *Tensor[T, P]) Close() error {
	if err := t.buffer.Free(); err != nil || t.release == nil {
		return err
	}
	return t.release()
}

// A producersMemory is a resource whose one block is the tensor, so that an ordinary buffer can keep track of its uses.
type producersMemory[P mr.Pointer] struct {
	dev     *mr.Device
	start   P
	deleter func()
}

// Device implements [mr.DeviceBinder].
func (m *producersMemory[P]) Device() *mr.Device { return m.dev }

// Allocate is called once, by Import.
func (m *producersMemory[P]) Allocate(mr.Layout, *mr.Stream) (P, error) { return m.start, nil }

// Deallocate calls the deleter once the work on s is done, since the producer may reuse the memory at once.
func (m *producersMemory[P]) Deallocate(_ P, _ mr.Layout, s *mr.Stream) error {
	work, err := s.ReuseFence()
	if err != nil {
		return err
	}
	if done, _ := work.Done(); done { // an error comes up again in the wait
		m.deleter()
		return nil
	}
	finish := func() error {
		err := work.Wait(context.Background())
		if err == nil {
			m.deleter()
		}
		return err
	}
	if dev := s.Device(); dev != nil {
		dev.UndoInBackground(finish)
	} else {
		go func() { logFailure(finish()) }()
	}
	return nil
}
