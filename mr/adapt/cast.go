package adapt

import (
	"fmt"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// Cast changes a resource's pointer type and nothing else: to another library's type, or from managed or pinned to
// device, for code that only kernels touch. Device memory cannot be cast to a kind that the CPU can touch, nor plain
// host memory to one that a GPU can. Where the CPU and the GPU cannot use managed memory at once, that cannot be cast
// to pinned or plain host memory, which the CPU may touch at any time.
func Cast[To, From mr.Pointer](r mr.MemoryResource[From]) mr.MemoryResource[To] {
	from, to := From(0).Kind(), To(0).Kind()
	if from != to && (from == mr.DeviceMemory || from == mr.HostMemory) {
		return unusable[To]{fmt.Errorf("%w: %v memory cannot be used as %v memory", mr.ErrUnsupported, from, to)}
	}
	if dev := mr.DeviceOf(r); from != to && to.HostVisible() && barsCPU[From](dev) {
		return unusable[To]{fmt.Errorf("%w: managed memory of %v cannot be used as %v memory, "+
			"since the CPU may not touch it while a kernel runs", mr.ErrUnsupported, dev, to)}
	}
	r = orMissing(r)
	return &cast[To, From]{source: r, link: [1]mr.Link{mr.LinkTo(r)}, dev: mr.DeviceOf(r)}
}

// A cast is an [mr.Junction] with one upstream.
type cast[To, From mr.Pointer] struct {
	source mr.MemoryResource[From]
	link   [1]mr.Link
	dev    *mr.Device
}

func (c *cast[To, From]) Allocate(l mr.Layout, s *mr.Stream) (To, error) {
	if err := c.dev.Accepts(To(0).Kind(), s); err != nil && !l.Empty() {
		return 0, err
	}
	p, err := c.source.Allocate(l, s)
	return To(p), err
}

func (c *cast[To, From]) Deallocate(p To, l mr.Layout, s *mr.Stream) error {
	if err := c.dev.Accepts(p.Kind(), s); err != nil && p != 0 {
		return err
	}
	return c.source.Deallocate(From(p), l, s)
}

func (c *cast[To, From]) Resize(r mr.Resizing[To]) error {
	if err := c.dev.Accepts(r.Ptr.Kind(), r.Stream); err != nil {
		return err
	}
	return mr.Resize(c.source, From(r.Ptr), r.Layout, r.Size, r.Stream)
}

func (c *cast[To, From]) Upstreams() []mr.Link       { return c.link[:] }
func (c *cast[To, From]) Source(driver.Addr) mr.Link { return c.link[0] }

func (c *cast[To, From]) IsEqual(other mr.MemoryResource[To]) bool {
	if twin, ok := other.(*cast[To, From]); ok {
		return mr.Equal(c.source, twin.source)
	}
	same, ok := c.source.(mr.MemoryResource[To])
	return ok && mr.Equal(same, other)
}
