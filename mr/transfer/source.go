package transfer

// Unpinning memory waits for the copies that use it and, on CUDA and HIP, for all the work on the device. A transfer
// must wait for neither: the first would hold up a cancellation, and the second is other people's work. So a free that
// could wait is left to a goroutine. The default rings of a device come from one pool, which lasts until the last of
// those goroutines has run, so that rings are reused, and do not pile up, while the device is busy.

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

var (
	mu          sync.Mutex // guards the two maps, and the users of each pool
	sharedPools = map[*mr.Device]*sharedPool{}
	cleanUps    = map[*mr.Device][]chan struct{}{} // each is closed when its goroutine is done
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
	inBackground(src.dev, free)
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

var errNotYet = errors.New("the ring of a transfer is still being freed")

// inBackground runs free on a goroutine, which the device's next Synchronize or Close waits for.
func inBackground(dev *mr.Device, free func() error) {
	done := make(chan struct{})
	mu.Lock()
	earlier, registered := cleanUps[dev]
	cleanUps[dev] = append(slices.DeleteFunc(earlier, isClosed), done)
	mu.Unlock()
	if !registered {
		// The device keeps an undo that has failed, so this one fails the first time.
		first := true
		_ = dev.Undo(func() error {
			if first {
				first = false
				return errNotYet
			}
			awaitCleanUps(dev)
			return nil
		})
	}
	go func() {
		defer close(done)
		// Waiting here keeps a thread from blocking inside the driver. If it fails, the free itself still waits.
		_ = dev.AwaitIdle(context.Background())
		_ = dev.Undo(free) // the device tries again, and its Close reports what still fails
	}()
}

func awaitCleanUps(dev *mr.Device) {
	mu.Lock()
	running := cleanUps[dev]
	delete(cleanUps, dev)
	mu.Unlock()
	// A closed device runs its undos as its last block is freed, and that may be by one of these very goroutines.
	if dev.Closed() {
		return
	}
	for _, done := range running {
		<-done
	}
}

func isClosed(done chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
