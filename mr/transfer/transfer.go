// Package transfer moves data between files and GPU memory.
//
// [Load] fills a buffer from an [io.ReaderAt], and [Save] writes one to an [io.WriterAt]. The data passes through a
// ring of at most 16 MiB of pinned memory, so the CPU reads or writes one chunk while the GPU copies another. The file
// holds the elements as they lie in memory.
package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"unsafe"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pinned"
)

// Options are the options of [Load] and [Save]. The zero value is a good default.
type Options struct {
	// Pinned is where the ring comes from. By default it is pinned for the call, which is slow, so a program that makes
	// many transfers should give a pool. If the resource's free waits for queued work, so does the transfer. Once the
	// context has ended, that free goes on in the background, and the device's Close waits for it.
	Pinned mr.MemoryResource[pinned.Ptr]
	// Progress is called on the caller's goroutine after each chunk, with the bytes that have arrived and their total.
	Progress func(done, total int)
}

// Load fills dst with the bytes of src from offset on. It follows the work queued on s or, if s is nil, all the work
// that the buffer knows of, and returns when the data has arrived.
//
// The error of a read names the offset in the file. It wraps the reader's error, or [io.ErrUnexpectedEOF] if the file
// is too short. When ctx ends, Load returns as soon as the current call of ReadAt has. After any error the contents of
// dst are undefined, and copies into it may still be queued on s; freeing a buffer is ordered after those.
func Load[T any, P mr.Pointer](
	ctx context.Context, dst mr.Range[T, P], src io.ReaderAt, offset int64, s *mr.Stream, opts Options,
) error {
	if src == nil {
		return errors.New("the reader is nil")
	}
	j := job[T, P]{loading: true, fileCall: src.ReadAt, offset: offset, stream: s, opts: opts}
	return j.run(ctx, dst)
}

// Save writes src to dst from offset on. It is ordered, cancelled and fails as [Load] is, and a short write matches
// [io.ErrShortWrite].
func Save[T any, P mr.Pointer](
	ctx context.Context, dst io.WriterAt, offset int64, src mr.Range[T, P], s *mr.Stream, opts Options,
) error {
	if dst == nil {
		return errors.New("the writer is nil")
	}
	j := job[T, P]{fileCall: dst.WriteAt, offset: offset, stream: s, opts: opts}
	return j.run(ctx, src)
}

// The first read and the last copy overlap with nothing, so a transfer is cut into many chunks. Below minChunk the
// driver's calls would cost more than that saves.
const (
	wantedChunks       = 32
	minChunk, maxChunk = 256 << 10, 4 << 20
)

// A job is one call of Load or Save.
type job[T any, P mr.Pointer] struct {
	loading  bool
	fileCall func(p []byte, offset int64) (int, error) // ReadAt or WriteAt
	offset   int64
	stream   *mr.Stream
	opts     Options

	memory      mr.View[T, P]
	elementSize int
	chunkLen    int // in elements
	chunks      int
}

func (j *job[T, P]) run(ctx context.Context, r mr.Range[T, P]) (err error) {
	if j.memory, err = wholeView(r); err != nil {
		return err
	}
	size := j.memory.Size()
	if j.offset < 0 || j.offset > math.MaxInt64-int64(size) {
		return fmt.Errorf("%w: no file holds %d bytes at offset %d", mr.ErrInvalidLayout, size, j.offset)
	}
	if err := cmp.Or(ctx.Err(), j.stream.Ready()); err != nil || size == 0 {
		return err
	}
	j.elementSize = size / j.memory.Len()
	j.chunkLen = max(1, min(max(size/wantedChunks, minChunk), maxChunk)/j.elementSize)
	j.chunks = (j.memory.Len() + j.chunkLen - 1) / j.chunkLen

	// Downloading an element waits for earlier work by the rules of every other copy, and refuses a wrong stream before
	// the file is touched. A stream that is stuck therefore ties up no ring either.
	_, err = j.memory.At(ctx, 0, j.stream)
	if replaced := j.loading && errors.Is(err, mr.ErrOverwritten); err != nil && !replaced {
		return err
	}
	switch dev := cmp.Or(j.stream.Device(), j.memory.Device()); {
	case cpuMayTouch(P(0).Kind(), cmp.Or(j.memory.Device(), dev)):
		return j.inPlace(ctx)
	case j.chunks == 1:
		return j.throughSlice(ctx)
	default:
		return j.throughRing(ctx, dev)
	}
}

// wholeView returns a view of all of a buffer or a view.
func wholeView[T any, P mr.Pointer](r mr.Range[T, P]) (mr.View[T, P], error) {
	switch r := r.(type) {
	case nil:
		return mr.View[T, P]{}, nil
	case interface {
		Len() int
		Slice(low, high int) (mr.View[T, P], error)
	}:
		return r.Slice(0, r.Len())
	}
	return mr.View[T, P]{}, fmt.Errorf("%w: a %T is neither a buffer nor a view", mr.ErrUnsupported, r)
}

func cpuMayTouch(kind mr.Kind, dev *mr.Device) bool {
	barred := kind == mr.ManagedMemory && dev != nil && dev.Info().ExclusiveManaged
	return kind.HostVisible() && !barred
}

// inPlace gives the file the memory itself.
func (j *job[T, P]) inPlace(ctx context.Context) error {
	for i := range j.chunks {
		chunk, err := j.chunk(ctx, i)
		if err != nil {
			return err
		}
		if err := j.callFile(i, mr.UnsafePointer(chunk.Ptr()), chunk.Size()); err != nil {
			return err
		}
		j.report(i)
	}
	return nil
}

// throughSlice moves a single chunk, for which pinning would cost more than the copy.
func (j *job[T, P]) throughSlice(ctx context.Context) error {
	elements := make([]T, j.memory.Len())
	if !j.loading {
		if err := j.memory.Download(ctx, elements, j.stream); err != nil {
			return err
		}
	}
	if err := j.callFile(0, unsafe.Pointer(&elements[0]), j.memory.Size()); err != nil {
		return err
	}
	if j.loading {
		if err := j.memory.Upload(ctx, elements, j.stream); err != nil {
			return err
		}
	}
	j.report(0)
	return nil
}

// chunk returns a chunk of the memory, unless ctx has ended or the memory has been freed.
func (j *job[T, P]) chunk(ctx context.Context, i int) (mr.View[T, P], error) {
	chunk, err := j.memory.Slice(i*j.chunkLen, j.chunkEnd(i))
	return chunk, cmp.Or(ctx.Err(), err)
}

func (j *job[T, P]) chunkEnd(i int) int { return min((i+1)*j.chunkLen, j.memory.Len()) }

// report says that chunk i has arrived, and so have those before it.
func (j *job[T, P]) report(i int) {
	if j.opts.Progress != nil {
		j.opts.Progress(j.chunkEnd(i)*j.elementSize, j.memory.Size())
	}
}

// callFile reads or writes the file's part of chunk i, whose bytes are at p.
func (j *job[T, P]) callFile(i int, p unsafe.Pointer, size int) error {
	offset := j.offset + int64(i*j.chunkLen*j.elementSize)
	n, err := j.fileCall(unsafe.Slice((*byte)(p), size), offset)
	// The contract of ReadAt names io.EOF itself. An error that wraps it is a failure like any other.
	atEnd := j.loading && err == io.EOF //nolint:errorlint // see above
	switch {
	case n == size && (err == nil || atEnd):
		return nil
	case atEnd || err == nil && j.loading:
		err = io.ErrUnexpectedEOF
	case err == nil:
		err = io.ErrShortWrite
	}
	verb := "writing"
	if j.loading {
		verb = "reading"
	}
	return fmt.Errorf("%s at offset %d: %w", verb, offset+int64(min(max(n, 0), size)), err)
}
