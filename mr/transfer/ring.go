package transfer

// Chunk i passes through slot i%slots of the ring. One goroutine does everything: the copies run behind it on the
// stream, and it waits for a slot's fence before it touches that slot again.

import (
	"context"
	"errors"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pinned"
)

// slots is more than the two that overlapping needs, so that an uneven reader does not leave the stream idle.
const slots = 4

type ring[T any, P mr.Pointer] struct {
	*job[T, P]
	buffer *mr.Buffer[T, pinned.Ptr] // its copies are among its uses, so its free is ordered after them
	copied [slots]mr.Fence           // the last copy to or from each slot
}

func (j *job[T, P]) throughRing(ctx context.Context, dev *mr.Device) (err error) {
	ownStream := j.stream == nil
	if ownStream {
		if j.stream, err = dev.NewStream(); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, dev.Undo(j.stream.Close)) }()
	}
	source, err := openSource(dev, j.opts.Pinned)
	if err != nil {
		return err
	}
	r := ring[T, P]{job: j}
	defer func() {
		if ownStream {
			// The caller cannot wait for this stream, and nothing but a few of our copies is queued on it.
			err = errors.Join(err, j.stream.Synchronize(context.WithoutCancel(ctx)))
		}
		err = errors.Join(err, source.close(ctx, r.buffer.Free, j.stream))
	}()
	if r.buffer, err = mr.MakeContext[T](ctx, source.resource, min(slots*j.chunkLen, j.memory.Len()), nil); err != nil {
		return err
	}
	if j.loading {
		return r.pipeline(ctx, r.readAndCopy, func(int) error { return nil })
	}
	return r.pipeline(ctx, r.copyOut, r.write)
}

// pipeline calls start for each chunk, which queues its copy, and finish when that copy is complete.
func (r *ring[T, P]) pipeline(
	ctx context.Context, start func(i int, chunk mr.View[T, P]) error, finish func(i int) error,
) error {
	for i := range r.chunks + slots {
		if oldest := i - slots; oldest >= 0 {
			if err := r.copied[oldest%slots].Wait(ctx); err != nil {
				return err
			}
			if err := ctx.Err(); err != nil {
				return err
			}
			if err := finish(oldest); err != nil {
				return err
			}
			r.report(oldest)
		}
		if i >= r.chunks {
			continue
		}
		chunk, err := r.chunk(ctx, i)
		if err != nil {
			return err
		}
		if err := start(i, chunk); err != nil {
			return err
		}
		if r.copied[i%slots], err = r.stream.Fence(); err != nil {
			return err
		}
	}
	return nil
}

// slot returns the part of the ring that holds chunk i.
func (r *ring[T, P]) slot(i int) (mr.View[T, pinned.Ptr], error) {
	start := i % slots * r.chunkLen
	return r.buffer.Slice(start, start+r.chunkEnd(i)-i*r.chunkLen)
}

func (r *ring[T, P]) readAndCopy(i int, chunk mr.View[T, P]) error {
	slot, err := r.slot(i)
	if err != nil {
		return err
	}
	if err := r.callFile(i, slot.Ptr().Host(), slot.Size()); err != nil {
		return err
	}
	return mr.Copy(chunk, slot, r.stream)
}

func (r *ring[T, P]) copyOut(i int, chunk mr.View[T, P]) error {
	slot, err := r.slot(i)
	if err != nil {
		return err
	}
	return mr.Copy(slot, chunk, r.stream)
}

func (r *ring[T, P]) write(i int) error {
	slot, err := r.slot(i)
	if err != nil {
		return err
	}
	return r.callFile(i, slot.Ptr().Host(), slot.Size())
}
