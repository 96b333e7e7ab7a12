package transfer

// Unpinning memory waits for the copies that use it and, on CUDA and HIP, for all the work on the device. A transfer
// must wait for neither: the first would hold up a cancellation, and the second is other people's work. So a free that
// could wait is left to a goroutine. The default rings of a device come from one pool, which lasts until the last of
// those goroutines has run, so that rings are reused, and do not pile up, while the device is busy.

import (
	"context"
	"errors"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

var (
	mu          sync.Mutex // guards the map, and the users of each pool
	sharedPools = map[*mr.Device]*sharedPool{}
)

type sharedPool struct {
	*pool.Pool[pinned.Ptr]
	users int
}

// A source is where one transfer gets its ring.
type source struct {
	dev      *mr.Device
	resource mr.MemoryResource[pinned.Ptr]
	shared   *sharedPool // nil if the resource is the caller's
}

func openSource(dev *mr.Device, given mr.MemoryResource[pinned.Ptr]) (source, error) {
	if given != nil {
		return source{dev: dev, resource: given}, nil
	}
	mu.Lock()
	defer mu.Unlock()
	if sharedPools[dev] == nil {
		p, err := pool.New(pinned.New(dev), pool.Options{})
		if err != nil {
			return source{}, err
		}
		sharedPools[dev] = &sharedPool{Pool: p}
	}
	shared := sharedPools[dev]
	shared.users++
	return source{dev, shared.Pool, shared}, nil
}

// close frees the ring, whose copies are on s, and waits for no queued work.
func (src source) close(freeRing func() error, s *mr.Stream) error {
	err := src.withoutWaiting(src.resource, s, freeRing)
	if src.shared == nil {
		return err
	}
	leave := sync.OnceValue(src.leave)
	return errors.Join(err, src.withoutWaiting(src.shared.Upstream(), s, func() error {
		if last := leave(); last {
			return src.shared.Close()
		}
		return nil
	}))
}

// leave ends this transfer's use of the shared pool, and reports whether it was the last.
func (src source) leave() (last bool) {
	mu.Lock()
	defer mu.Unlock()
	if src.shared.users--; src.shared.users > 0 {
		return false
	}
	delete(sharedPools, src.dev)
	return true
}

// withoutWaiting runs free, which gives r memory that s has used: at once if that cannot block, and otherwise later.
func (src source) withoutWaiting(r mr.MemoryResource[pinned.Ptr], s *mr.Stream, free func() error) error {
	waits := mr.PropertiesOf(r).FreeWaits
	if waits == mr.WaitsForNothing || waits == mr.WaitsForStream && isIdle(s) {
		return src.dev.Undo(free)
	}
	src.dev.UndoInBackground(func() error {
		// Waiting here keeps a thread from blocking inside the driver. If it fails, the free itself still waits.
		_ = src.dev.AwaitIdle(context.Background())
		return free()
	})
	return nil
}

func isIdle(s *mr.Stream) bool {
	fence, err := s.ReuseFence()
	if err != nil {
		return false
	}
	done, err := fence.Done()
	return done && err == nil
}
