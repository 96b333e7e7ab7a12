package sim

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim/internal/sparse"
)

// A work is what a stream runs or a graph keeps.
type work struct {
	operands []operand
	run      func([]view) // called without the lock, with a view for each operand; nil if no byte is touched
	views    []view
	site     site
	strays   bool // it has been reported for touching what is not its block
	blocks   int  // GPU.blocksMade when the work was made
}

// submit queues new work on s, or adds it to the capture that s is in.
func (g *GPU) submit(s *stream, run func([]view), operands ...operand) error {
	w, err := g.prepare(operands, run)
	if err == nil && s.capture == nil { // captured work is checked at each launch
		err = g.checkAttachments(s, w)
	}
	if err != nil {
		return err
	}
	w.strays = g.checkBlocks(w)
	if s.capture != nil {
		return g.record(s, w)
	}
	g.enqueue(s, w)
	return nil
}

func (g *GPU) prepare(operands []operand, run func([]view)) (w work, err error) {
	w = work{operands: operands, run: run, views: make([]view, len(operands)), site: g.site(), blocks: g.blocksMade}
	for i, o := range operands {
		if w.views[i], err = g.resolve(o); err != nil {
			break
		}
	}
	return w, err
}

func (g *GPU) enqueue(s *stream, w work) {
	s.ticks++
	g.checkRaces(s, w)
	var onHost []*hostUse
	if g.config.Races && w.run != nil {
		g.checkWritten(w)
		onHost = g.shadowHostMemory(s, w)
	}
	w.pin(+1)
	finish := func() {
		w.pin(-1)
		for _, u := range onHost {
			u.finished = true
		}
	}
	g.push(s, step{drop: finish, run: func() {
		defer func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			finish()
		}()
		if w.run != nil {
			w.run(w.views)
		}
	}})
}

// pin keeps the memory from being freed, so that misuse cannot crash the process.
func (w work) pin(delta int) {
	for _, v := range w.views {
		for _, p := range v {
			p.queued += delta
		}
	}
}

// A Kernel stands in for code that runs on a GPU.
type Kernel struct {
	// Reads are the bytes that it needs the values of, and Writes those that it gives values to.
	Reads, Writes []Range
	// Run, if set, gets the bytes of each range when the stream reaches the kernel. Those of Writes hold what the
	// memory did, and are stored when Run returns. It runs on another goroutine, and must not keep the slices.
	// It reaches pinned and managed memory through them too, since any other access is the CPU's.
	Run func(reads, writes [][]byte)
}

// Launch queues a kernel, or captures it. Handle 0 means the default stream of device 0.
func (g *GPU) Launch(handle driver.Stream, k Kernel) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	s, err := g.anyStream(handle)
	if err != nil {
		return err
	}
	if s.physical.lossFault != nil {
		return g.refuse(driver.ErrDeviceLost, "device %d is lost", s.physical.info.Ordinal)
	}
	var operands []operand
	for i, r := range slices.Concat(k.Reads, k.Writes) {
		operands = append(operands, operand{Range: r, writes: i >= len(k.Reads), by: s.physical, inert: k.Run == nil})
	}
	launched, reads := g.site(), len(k.Reads)
	return g.submit(s, func(views []view) {
		if k.Run == nil {
			return
		}
		defer g.reportPanic(launched)
		data := make([][]byte, len(views))
		for i, v := range views {
			data[i] = make([]byte, operands[i].Size)
			g.touch(func() { v.read(data[i]) })
		}
		k.Run(slices.Clone(data[:reads]), slices.Clone(data[reads:]))
		for i := reads; i < len(views); i++ {
			g.touch(func() { views[i].write(data[i]) })
		}
	}, operands...)
}

func (g *GPU) reportPanic(launched site) {
	if cause := recover(); cause != nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.report("the kernel launched%v panicked: %v", launched.orElse(" earlier"), cause)
	}
}

func (d *device) Fill(dst driver.Addr, value byte, size int, on driver.Stream) error {
	return d.onStream(CallFill, size, on, func(s *stream) error {
		return d.fill(s, Range{dst, size}, sparse.Pattern{value, value, value, value})
	})
}

func (d *device) FillWords(dst driver.Addr, value uint32, count int, on driver.Stream) error {
	return d.onStream(CallFillWords, count*4, on, func(s *stream) error {
		if dst%4 != 0 || count < 0 || count > math.MaxInt/4 {
			return d.gpu.misuse(driver.ErrInvalidLayout, "%d words at %#x", count, dst)
		}
		var pattern sparse.Pattern
		binary.NativeEndian.PutUint32(pattern[:], value)
		return d.fill(s, Range{dst, count * 4}, pattern)
	})
}

func (d *device) fill(s *stream, dst Range, pattern sparse.Pattern) error {
	run := func(v []view) { d.gpu.touch(func() { v[0].fill(pattern) }) }
	return d.gpu.submit(s, run, operand{Range: dst, writes: true, by: d.physical})
}

func (d *device) Copy(dst, src driver.Addr, size int, on driver.Stream) error {
	return d.onStream(CallCopy, size, on, func(s *stream) error {
		return d.gpu.copy(s, dst, src, d.physical, d.physical, size)
	})
}

func (d *device) CopyPeer(
	dst driver.Addr, dstDevice driver.Device, src driver.Addr, srcDevice driver.Device, size int, on driver.Stream,
) error {
	return d.onStream(CallCopyPeer, size, on, func(s *stream) error {
		dstPhysical, err := d.deviceHolding(dst, dstDevice)
		if err != nil {
			return err
		}
		srcPhysical, err := d.deviceHolding(src, srcDevice)
		if err != nil {
			return err
		}
		return d.gpu.copy(s, dst, src, dstPhysical, srcPhysical, size)
	})
}

// deviceHolding returns the physical device that the caller says holds addr, and checks that claim.
func (d *device) deviceHolding(addr driver.Addr, named driver.Device) (*physicalDevice, error) {
	pd, err := d.physicalOf(named)
	if r := d.gpu.regionAt(addr); err == nil && r != nil && r.memory.host == nil && r.physical != pd {
		return nil, d.gpu.misuse(driver.ErrWrongDevice, "%#x is not on device %d", addr, pd.info.Ordinal)
	}
	return pd, err
}

func (g *GPU) copy(s *stream, dst, src driver.Addr, dstPhysical, srcPhysical *physicalDevice, size int) error {
	if size > 0 && max(dst, src)-min(dst, src) < driver.Addr(size) {
		return g.misuse(driver.ErrInvalidPointer, "%d bytes at %#x and at %#x overlap", size, dst, src)
	}
	return g.submit(s, func(v []view) { g.touch(func() { v[1].copyFrom(v[0]) }) },
		operand{Range: Range{src, size}, by: srcPhysical, copied: true},
		operand{Range: Range{dst, size}, by: dstPhysical, copied: true, writes: true})
}

func (d *device) Read(dst []byte, src driver.Addr) error {
	return d.transfer(CallRead, operand{Range: Range{src, len(dst)}}, func(v view) { v.read(dst) })
}

func (d *device) Write(dst driver.Addr, src []byte) error {
	return d.transfer(CallWrite, operand{Range: Range{dst, len(src)}, writes: true}, func(v view) { v.write(src) })
}

// transfer is work that the host does itself.
func (d *device) transfer(c Call, o operand, move func(view)) error {
	o.by, o.copied = d.physical, true
	return d.serve(c, o.Size, func() error {
		views, err := d.gpu.useOnHost(o)
		if err == nil {
			move(views[0])
		}
		return err
	})
}

// useOnHost checks a use that the host is about to make, and returns a view for each operand.
func (g *GPU) useOnHost(operands ...operand) ([]view, error) {
	w, err := g.prepare(operands, nil)
	if err != nil {
		return nil, err
	}
	g.checkBlocks(w)
	if g.config.Races {
		g.checkRaces(nil, w)
		g.checkWritten(w)
		for i, v := range w.views {
			for _, p := range v {
				if g.calledFrom(housekeeping, w.site) { // as a guard is checked before the CPU poisons its block
					g.settleWithin(g.blockAround(p), true)
				} else {
					g.settleWithin(p, operands[i].writes)
				}
			}
		}
	}
	return w.views, nil
}
