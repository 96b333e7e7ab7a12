package gpucheck

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

// pattern returns bytes that repeat at a prime distance, so that any that are out of place show.
func pattern(size int) []byte {
	period := make([]byte, 251)
	for i := range period {
		period[i] = byte(i)
	}
	return bytes.Repeat(period, size/len(period)+1)[:size]
}

func newBuffer[P mr.Pointer](r rig, from mr.MemoryResource[P], size int) *mr.Buffer[byte, P] {
	r.t.Helper()
	b, err := mr.Make[byte](from, size, nil)
	r.must(err)
	r.later(b.Free)
	return b
}

// requireBytes compares a buffer with what it should hold, once all the work that it knows of is done.
func requireBytes[P mr.Pointer](r rig, b *mr.Buffer[byte, P], want []byte, complaint string) {
	r.t.Helper()
	got := make([]byte, b.Len())
	r.must(b.Download(r.t.Context(), got, nil))
	require.True(r.t, bytes.Equal(want, got), complaint)
}

// checkRows sends rows of an odd width from a slice through two buffers and back, at four pitches. The copy between the
// buffers is made by run.
func checkRows[D, S mr.Pointer](r rig, dst *mr.Buffer[byte, D], src *mr.Buffer[byte, S], run func(copyRows) error) {
	const srcPitch, dstPitch, width = 4099, 4096, 3001
	height := min(src.Len(), dst.Len()) / srcPitch
	sent, want := pattern(height*width), bytes.Repeat([]byte{fresh}, dst.Len())
	for row := range height {
		copy(want[1+row*dstPitch:], sent[row*width:][:width])
	}
	from := must.Get(mr.PitchedOf(src, width, height, srcPitch))
	to := must.Get(mr.PitchedOf(must.Get(dst.Slice(1, dst.Len())), width, height, dstPitch))
	r.must(src.Fill(stale, nil))
	r.must(dst.Fill(fresh, nil))
	r.must(from.Upload(r.t.Context(), sent, width, nil))
	r.must(run(func(s *mr.Stream) error { return mr.CopyPitched(to, from, s) }))
	kinds := fmt.Sprintf("from %v to %v memory", S(0).Kind(), D(0).Kind())
	requireBytes(r, dst, want, "a pitched copy missed its rows or touched the padding, "+kinds)

	got := bytes.Repeat([]byte{fresh}, dst.Len())
	r.must(to.Download(r.t.Context(), got[1:], dstPitch, nil))
	require.True(r.t, bytes.Equal(want, got), "a pitched download missed its rows or touched the padding, "+kinds)
}

type copyRows func(*mr.Stream) error

func onStream(s *mr.Stream) func(copyRows) error {
	return func(queue copyRows) error { return queue(s) }
}

func (r rig) inGraph(queue copyRows) error {
	s := r.Stream(0)
	graph, err := s.Capture(func() error { return queue(s) })
	r.must(err)
	defer graph.Close()
	return graph.Launch(s)
}

const someRows = 64 << 10

func TestDriverPitchedCopiesTouchOnlyTheirRows(t *testing.T) {
	each(t, func(r rig) {
		a, b := newBuffer(r, device.New(r.dev), someRows), newBuffer(r, device.New(r.dev), someRows)
		host, run := newBuffer(r, pinned.New(r.dev), someRows), onStream(r.Stream(0))
		checkRows(r, a, b, run)
		checkRows(r, a, host, run)
		checkRows(r, host, a, run)
		if _, captures := r.api.(driver.Capturer); captures {
			checkRows(r, a, b, r.inGraph)
			checkRows(r, a, host, r.inGraph)
		}
		r.needsManagedMemory()
		checkRows(r, newBuffer(r, managed.New(r.dev), someRows), a, run)
	})
}

func TestDriverPitchedCopiesSpanMappings(t *testing.T) {
	each(t, func(r rig) {
		p := newPaged(r.t, r.dev, pool.Options{})
		dst, src := r.growInSteps(p, 2*pageSize, nil), r.growInSteps(p, 2*pageSize, nil)
		checkRows(r, dst, src, onStream(r.Stream(0)))
		checkRows(r, dst, src, r.inGraph)
	})
}

func TestSharingRowsWithAnotherDevice(t *testing.T) {
	eachPool(t, pool.Options{}, func(r rig, p *pool.Pool[device.Ptr]) {
		here, there := newBuffer(r, p, someRows), newBuffer(r, device.New(r.peer()), someRows)
		checkRows(r, there, here, onStream(r.Stream(1)))
		checkRows(r, here, there, onStream(r.Stream(1)))
	})
}
