package pool

import (
	"cmp"
	"fmt"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
)

// FixedOptions configure a [Fixed] pool.
type FixedOptions struct {
	// BlockSize is the largest request, and what each takes after rounding up to 256 bytes. The default is 1 MiB.
	BlockSize int
	// BlocksPerChunk is how many blocks are taken from the upstream at a time. The default is 128.
	BlocksPerChunk int
	// MaxSize caps the bytes reserved; 0 means no cap.
	MaxSize int
}

// A Fixed is a pool whose blocks are all of one size, so that any free block fits any request.
type Fixed[P mr.Pointer] struct {
	pool      *Pool[P]
	blockSize int
}

// NewFixed makes a fixed-size pool that takes chunks from upstream. Close it when it is no longer needed.
func NewFixed[P mr.Pointer](upstream mr.MemoryResource[P], opts FixedOptions) (*Fixed[P], error) {
	size, count := cmp.Or(opts.BlockSize, units.MiB), cmp.Or(opts.BlocksPerChunk, 128)
	if size < 0 || count < 0 || max(size, mr.DefaultAlign) > maxBlock/count {
		return nil, fmt.Errorf("%w: cannot make chunks of %d blocks of %d bytes", mr.ErrInvalidLayout, count, size)
	}
	rounded := units.RoundUp(size, mr.DefaultAlign)
	p, err := New(upstream, Options{
		MaxSize: opts.MaxSize, ChunkSize: rounded * count, Round: func(int) int { return rounded },
	})
	if err != nil {
		return nil, err
	}
	return &Fixed[P]{pool: p, blockSize: size}, nil
}

// Allocate returns a block. A request larger than the block size is [mr.ErrInvalidLayout].
func (f *Fixed[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	if l.Size > f.blockSize {
		return 0, fmt.Errorf("%w: %d bytes do not fit blocks of %d", mr.ErrInvalidLayout, l.Size, f.blockSize)
	}
	return f.pool.Allocate(l, s)
}

// Deallocate is as [Pool.Deallocate].
func (f *Fixed[P]) Deallocate(p P, l mr.Layout, s *mr.Stream) error {
	return f.pool.Deallocate(p, l, s)
}

// Upstream returns the pool that keeps the blocks, through which statistics, trimming and look-up are found.
func (f *Fixed[P]) Upstream() mr.MemoryResource[P] { return f.pool }

// Close is as [Pool.Close].
func (f *Fixed[P]) Close() error { return f.pool.Close() }
