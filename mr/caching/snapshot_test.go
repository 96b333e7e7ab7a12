package caching_test

import (
	"bytes"
	"errors"
	"path"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/trace"
)

// A segmentChecker is a sink that fails the test unless every block lies in a segment that it has been told of.
type segmentChecker struct {
	t        *testing.T
	mu       sync.Mutex
	reserved spans.Set
	bytes    int
	actions  map[mr.Action]int
}

func checkSegments(t *testing.T, a *allocator) (c *segmentChecker, detach func()) {
	c = &segmentChecker{t: t, actions: map[mr.Action]int{}}
	return c, a.Observer().AttachWithSegments(adapt.SinkFunc(func(r mr.Record) {
		a.Stats() // no lock is held
		c.record(r)
	}))
}

func (c *segmentChecker) record(r mr.Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.actions[r.Action]++
	lo, hi := int(r.Addr), int(r.Addr)+r.Layout.Size
	around, known := c.reserved.At(lo)
	switch r.Action {
	case mr.SegmentAllocated, mr.SegmentMapped:
		assert.False(c.t, known, "%v of %#x, which is there already", r.Action, lo)
		c.reserved.Add(lo, hi)
		c.bytes += r.Layout.Size
	case mr.SegmentFreed, mr.SegmentUnmapped:
		c.reserved.Delete(lo, hi)
		c.bytes -= r.Layout.Size
		fallthrough
	case mr.Allocated, mr.Freed:
		assert.True(c.t, known && hi <= around.Hi, "%v of %#x, which is in no segment", r.Action, lo)
	}
}

func TestASinkHearsOfSegmentsInOrderWithTheirBlocks(t *testing.T) {
	eachBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing})
		checker, detach := checkSegments(t, r.allocator)
		var workers sync.WaitGroup
		for worker := range 4 {
			s := mrtest.Stream(t, r.Device())
			workers.Go(func() {
				for i := range 20 {
					r.SetCaching(worker+i != 10)
					buf, err := mr.Make[byte](r.allocator, (1+(worker+i)%5)*mib, s)
					assert.NoError(t, errors.Join(err, buf.Free(), r.EmptyCache(t.Context())))
				}
			})
		}
		workers.Wait()
		take(t, r.allocator, 3*mib, r.s)
		assert.Equal(t, r.Stats().Reserved.Current, checker.bytes)
		kinds := map[caching.Backing][2]mr.Action{
			caching.Pages:  {mr.SegmentMapped, mr.SegmentUnmapped},
			caching.Chunks: {mr.SegmentAllocated, mr.SegmentFreed},
		}[backing]
		assert.Positive(t, min(checker.actions[kinds[0]], checker.actions[kinds[1]]))

		detach()
		before := checker.bytes
		take(t, r.allocator, 100*mib, r.s)
		assert.Equal(t, before, checker.bytes)
	})
}

func TestASegmentWhoseFreeFailsIsReportedAgain(t *testing.T) {
	for _, cached := range []bool{true, false} {
		r := newRig(t, sim.Config{}, caching.Options{Backing: caching.Chunks})
		r.SetCaching(cached)
		checker, _ := checkSegments(t, r.allocator)
		p, err := r.Allocate(mr.Layout{Size: 2 * mib}, nil)
		require.NoError(t, err)
		r.gpu.Inject(sim.Fault{Call: sim.CallFree})
		require.Error(t, errors.Join(r.Free(p, nil), r.EmptyCache(t.Context())))
		assert.Equal(t, 2*mib, checker.bytes)
		assert.Equal(t, 2, checker.actions[mr.SegmentAllocated])
		if !cached {
			require.NoError(t, r.Free(p, nil))
		}
	}
}

func TestTheLogsKeepTheirFormsWithSegments(t *testing.T) {
	r := newRig(t, sim.Config{}, caching.Options{Backing: caching.Chunks})
	var file bytes.Buffer
	log := adapt.NewCSV(&file)
	r.Observer().AttachWithSegments(log)
	r.cycle(t, mib, r.s)
	require.NoError(t, log.Flush())
	assert.Equal(t, 3, bytes.Count(file.Bytes(), []byte("\n")), "a header, an allocation and a free")
}

func TestASnapshotLooksInsidePrivatePools(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing, Device: pool.Options{InitialSize: 32 * mib}})
		r.Observer().Attach(&adapt.History{})
		take(t, r.allocator, 1024, nil)
		r.captureScratch(t, 4*mib)
		private := r.captureScratch(t, 8*mib)
		buf, err := mr.Make[byte](private, 2048, nil)
		require.NoError(t, err)
		defer buf.Free()

		s := r.Snapshot(caching.SnapshotOptions{})
		live, end, pools := 0, driver.Addr(0), map[int]bool{}
		for _, segment := range s.Segments {
			require.GreaterOrEqual(t, segment.Addr, end, "segments overlap")
			end, pools[segment.Pool] = segment.Addr, true
			for _, span := range segment.Spans {
				require.Equal(t, end, span.Addr)
				end, live = end+driver.Addr(span.Size), live+span.Requested
			}
			require.Equal(t, segment.Addr+driver.Addr(segment.Size), end)
		}
		assert.Equal(t, 1024+2048, live)
		assert.Len(t, pools, 3)
		assert.Equal(t, "snapshot", s.Records[len(s.Records)-1].Label)

		s = r.Snapshot(caching.SnapshotOptions{Pool: private.Number(), NoRecords: true})
		assert.Equal(t, private.Segments(), s.Segments)
		assert.Nil(t, s.Records)
	})
}

func TestAMachinesSnapshotGoesIntoOneFile(t *testing.T) {
	eachBacking(t, func(t *testing.T, backing caching.Backing) {
		gpu := sim.New(sim.Config{Devices: 3, Capacity: 256 * mib})
		m, err := caching.OpenDriver(gpu, caching.Options{
			Backing: backing, MemoryFraction: 0.5, Settings: "garbage_collection_threshold:0.75",
		})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, m.Close()) })
		for _, ordinal := range []int{2, 0} {
			a, err := m.Allocator(ordinal)
			require.NoError(t, err)
			r := rig{allocator: a, s: mrtest.Stream(t, a.Device())}
			a.Observer().AttachWithSegments(&adapt.History{})
			a.Observer().Annotate("warm-up")
			r.cycle(t, (20+ordinal*10)*mib, r.s)
			buf, err := mr.Make[byte](r.captureScratch(t, 4*mib), 1024, nil)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, buf.Free()) })
		}
		s := m.Snapshot(caching.SnapshotOptions{})
		require.Len(t, s.Settings, 2)
		assert.Equal(t, mr.Settings{
			Device: 2, Backing: path.Base(t.Name()), Caching: true,
			Text: "garbage_collection_threshold:0.75", MemoryFraction: 0.5, CollectionThreshold: 0.75,
			MaxSize: 128 * mib, SoftLimit: 96 * mib,
		}, s.Settings[1])

		var file bytes.Buffer
		require.NoError(t, trace.WriteSnapshot(t.Context(), &file, s))
		for _, ordinal := range []int{0, 2} {
			tr, err := trace.Read(t.Context(), bytes.NewReader(file.Bytes()), trace.ReadOptions{Device: &ordinal})
			require.NoError(t, err)
			assert.Empty(t, tr.Warnings)
			assert.Equal(t, 2, tr.Source.Actions["snapshot"])
			assert.EqualValues(t, 1024, tr.Summary().FinalLive)
			assert.EqualValues(t, gpu.Used(ordinal), tr.Summary().FinalReserved)
			assert.Zero(t, tr.Reserved[0].Bytes)
			assert.EqualValues(t, gpu.Peak(ordinal), tr.Summary().PeakReserved)
		}
	})
}

func TestTheFileOfOnePrivatePoolHasNoOtherMemory(t *testing.T) {
	everyBacking(t, func(t *testing.T, backing caching.Backing) {
		r := newRig(t, sim.Config{}, caching.Options{Backing: backing})
		r.Observer().AttachWithSegments(&adapt.History{})
		r.Observer().Annotate("warm-up")
		take(t, r.allocator, 20*mib, nil)
		private := r.captureScratch(t, 4*mib)
		buf, err := mr.Make[byte](private, 2048, nil)
		require.NoError(t, err)
		defer buf.Free()

		s := r.Snapshot(caching.SnapshotOptions{Pool: private.Number()})
		assert.Equal(t, "warm-up", s.Records[0].Label)
		var file bytes.Buffer
		require.NoError(t, trace.WriteSnapshot(t.Context(), &file, s))
		tr, err := trace.Read(t.Context(), &file, trace.ReadOptions{})
		require.NoError(t, err)
		assert.True(t, tr.Summary().PeakUnknown)
		assert.Len(t, tr.Warnings, 1, "it warns only of that")
		assert.EqualValues(t, 2048, tr.Summary().FinalLive)
		assert.EqualValues(t, private.Stats().Reserved.Current, tr.Summary().FinalReserved)
	})
}
