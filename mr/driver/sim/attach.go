package sim

// Where managed memory is exclusive, its attachment says who may touch it. A kernel or a fill on a stream that it is
// not attached to is misuse. A copy is not, since the driver then reaches the memory from the host.
//
// The CPU's own loads and stores make no call. So while a hold bars the CPU from an allocation, its bytes are kept
// elsewhere, and junk lies at its address. A load then gives junk, and a store is found when the bytes come back.

import (
	"bytes"
	"slices"

	"github.com/gpumr/gpumr/internal/hostmem"
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim/internal/sparse"
)

// An attachment is that of a managed allocation, as of the work that has been queued.
type attachment struct {
	to, initial driver.Attachment
	stream      *stream     // set with driver.ToOneStream
	hiddenAt    driver.Addr // where the bytes are while the CPU is barred, or else 0
}

// exclusive reports whether a region's attachment matters.
func (r *region) exclusive() bool { return r.source == fromManaged && r.physical.info.ExclusiveManaged }

func (d *device) Attach(addr driver.Addr, to driver.Attachment, on driver.Stream) error {
	return d.serve(CallAttach, 0, func() error {
		g := d.gpu
		s, err := d.uncapturedStream(on)
		if err != nil {
			return err
		}
		r, err := d.ownRegion(fromManaged, addr)
		switch {
		case err != nil:
			return err
		case to != driver.ToAllStreams && to != driver.ToHost && to != driver.ToOneStream:
			return g.misuse(driver.ErrUnsupported, "attachment %d", to)
		case to == driver.ToOneStream && on == 0:
			return g.misuse(driver.ErrUnsupported, "memory cannot be attached to the default stream alone")
		case !r.exclusive():
			return nil
		}
		// Every use must be ordered before the change or after it, just as for a write.
		whole := operand{Range: Range{addr, r.size}, writes: true, by: d.physical}
		w, err := g.prepare([]operand{whole}, nil)
		if err != nil {
			return err
		}
		g.enqueue(s, w)
		g.attach(r, to, s)
		return nil
	})
}

func (g *GPU) attach(r *region, to driver.Attachment, s *stream) {
	if r.attached.to, r.attached.stream = to, nil; to == driver.ToOneStream {
		r.attached.stream = s
	}
	g.hideIfBarred(r)
}

// detachFrom gives what is attached to a stream that is being destroyed its first attachment again.
func (g *GPU) detachFrom(s *stream) {
	g.eachExclusive(func(r *region) {
		if r.attached.stream == s {
			g.attach(r, r.attached.initial, nil)
		}
	})
}

func (g *GPU) eachExclusive(visit func(*region)) {
	if !g.devices[0].info.ExclusiveManaged {
		return
	}
	for span := range g.regions.All() {
		if span.Value.exclusive() {
			visit(span.Value)
		}
	}
}

// checkAttachments refuses work that s may not run.
func (g *GPU) checkAttachments(s *stream, w work) error {
	for i, o := range w.operands {
		if o.copied || o.Size == 0 || !w.views[i][0].exclusive() {
			continue
		}
		if a := w.views[i][0].attached; a.to != driver.ToAllStreams && a.stream != s {
			return g.misuse(driver.ErrInvalidPointer, "%v are attached to %v, so %v cannot use them", o.Range, a.stream, s)
		}
	}
	return nil
}

// barsCPU reports whether a held stream could be using a managed allocation.
func (g *GPU) barsCPU(a attachment) bool {
	for _, held := range g.holds {
		if a.to == driver.ToAllStreams || a.stream == held {
			return true
		}
	}
	return false
}

// hideIfBarred moves the bytes of a managed allocation away or back, as its attachment and the holds now demand.
func (g *GPU) hideIfBarred(r *region) {
	if !r.exclusive() || !g.barsCPU(r.attached) {
		g.reveal(r)
		return
	}
	if r.attached.hiddenAt != 0 {
		return
	}
	addr, err := hostmem.Map(r.size)
	if err != nil {
		g.report("the CPU's use of the managed allocation at %#x cannot be checked: %v", r.base, err)
		return
	}
	r.attached.hiddenAt = addr
	g.moveBytes(r, addr)
	sparse.Junk.Fill(raw.Slice[byte](driver.Addr(r.base), r.size))
}

// reveal brings back the bytes of a region, if they are hidden, and reports a store to the junk.
func (g *GPU) reveal(r *region) {
	addr := r.attached.hiddenAt
	if addr == 0 {
		return
	}
	var junk [alignment]byte
	sparse.Junk.Fill(junk[:])
	at := r.base
	for found := range slices.Chunk(raw.Slice[byte](driver.Addr(r.base), r.size), alignment) {
		if !bytes.Equal(found, junk[:]) {
			g.report("the CPU wrote to managed memory while a stream was busy, which is fatal on this platform: "+
				"within %v of the allocation made%v", Range{driver.Addr(at), alignment}, r.site.orElse(" earlier"))
			break
		}
		at += alignment
	}
	r.attached.hiddenAt = 0
	g.moveBytes(r, driver.Addr(r.base))
	_ = hostmem.Unmap(addr, r.size) // it refuses only what it did not map
}

func (g *GPU) moveBytes(r *region, to driver.Addr) {
	g.moving.Lock()
	defer g.moving.Unlock()
	moved := raw.Slice[byte](to, r.size)
	copy(moved, r.memory.host)
	r.memory.host = moved
}

// touch runs f, in which running work reads or writes memory, while no bytes move.
func (g *GPU) touch(f func()) {
	g.moving.RLock()
	defer g.moving.RUnlock()
	f()
}
