package transfer

// Unpinning memory waits for the copies that use it and, on CUDA and HIP, for all the work on the device. That must
// not hold up a cancellation, so a free that could wait is left to a goroutine.
//
// Nor should a transfer with the default options wait for other people's work. So the default rings of a device come
// from one pool, which one such goroutine closes once no transfer uses it. While the device is busy they are reused.

import (
	"context"
	"errors"
	"math/bits"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

var (
	mu          sync.Mutex // guards the map, and the fields of each pool
	sharedPools = map[*mr.Device]*sharedPool{}
)

type sharedPool struct {
	*pool.Pool[pinned.Ptr]
	users   int
	closing bool // a goroutine will close it, unless it has users by then
}

// A source is where one transfer gets its ring.
type source struct {
	dev      *mr.Device
	resource mr.MemoryResource[pinned.Ptr]
	shared   *sharedPool // nil if the resource is the caller's
}

// powerOfTwo rounds the sizes of rings, so that the pool has few that are too small for the next.
func powerOfTwo(size int) int { return 1 << bits.Len(uint(size-1)) }

func openSource(dev *mr.Device, given mr.MemoryResource[pinned.Ptr]) (source, error) {
	if given != nil {
		return source{dev: dev, resource: given}, nil
	}
	mu.Lock()
	defer mu.Unlock()
	if sharedPools[dev] == nil {
		p, err := pool.New(pinned.New(dev), pool.Options{Round: powerOfTwo})
		if err != nil {
			return source{}, err
		}
		sharedPools[dev] = &sharedPool{Pool: p}
	}
	shared := sharedPools[dev]
	shared.users++
	return source{dev, shared.Pool, shared}, nil
}

// close frees the ring, whose copies are on s. If the caller's resource waits in its free, so does close, until ctx
// ends.
func (src source) close(ctx context.Context, freeRing func() error, s *mr.Stream) error {
	if src.shared != nil {
		return errors.Join(src.dev.Undo(freeRing), src.leave(s))
	}
	if !freeMayWait(src.resource, s) {
		return src.dev.Undo(freeRing)
	}
	select {
	case <-src.dev.UndoInBackground(freeRing):
	case <-ctx.Done():
	}
	return nil
}

// leave ends this transfer's use of the shared pool, and has that closed if it was the last.
func (src source) leave(s *mr.Stream) error {
	shared := src.shared
	mu.Lock()
	shared.users--
	closes := shared.users == 0 && !shared.closing
	shared.closing = shared.closing || closes
	mu.Unlock()
	if !closes {
		return nil
	}

	unused := sync.OnceValue(func() bool {
		mu.Lock()
		defer mu.Unlock()
		if shared.closing = false; shared.users == 0 {
			delete(sharedPools, src.dev)
		}
		return shared.users == 0
	})
	closeIfUnused := func() error {
		if !unused() {
			return nil
		}
		return shared.Close()
	}
	// A ring that is pending is that of a cancelled transfer, which may have had another stream.
	if !freeMayWait(shared.Upstream(), s) && shared.Stats().Pending == 0 {
		return src.dev.Undo(closeIfUnused)
	}
	src.dev.UndoInBackground(func() error {
		_ = src.dev.AwaitIdle(context.Background()) // the pool stays of use meanwhile; if this fails, Close still waits
		return closeIfUnused()
	})
	return nil
}

// freeMayWait reports whether giving r memory that s has used could block.
func freeMayWait(r mr.MemoryResource[pinned.Ptr], s *mr.Stream) bool {
	waits := mr.PropertiesOf(r).FreeWaits
	return waits == mr.WaitsForDevice || waits == mr.WaitsForStream && !isIdle(s)
}

func isIdle(s *mr.Stream) bool {
	fence, err := s.ReuseFence()
	if err != nil {
		return false
	}
	done, err := fence.Done()
	return done && err == nil
}
