package trace_test

import (
	"bufio"
	"bytes"
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/trace"
	"github.com/gpumr/gpumr/mr/trace/internal/pickle"
)

// snapshotWithSegments has each kind of segment entry, and a private pool in a block that the history shows whole.
func snapshotWithSegments() (s mr.Snapshot) {
	record := func(a mr.Action, addr driver.Addr, size int, label string) {
		s.Records = append(s.Records, mr.Record{
			Action: a, Device: 1, Addr: addr, Layout: mr.Layout{Size: size}, Label: label,
			Time: time.Unix(1e9, 0).Add(time.Duration(len(s.Records)) * time.Microsecond),
		})
	}
	record(mr.SegmentAllocated, 0x9000, 0x1000, "")
	record(mr.Annotated, 0, 0, "step 1")
	record(mr.SegmentMapped, 0x1000, 0x3000, "")
	record(mr.Allocated, 0x1000, 0x1000, "")
	record(mr.SegmentUnmapped, 0x3000, 0x1000, "")
	record(mr.Annotated, 0, 0, "snapshot")
	record(mr.SegmentFreed, 0x9000, 0x1000, "")
	s.Segments = []mr.Segment{
		{Device: 1, Addr: 0x1000, Size: 0x1000, Pool: 7, Spans: []mr.Span{
			{Addr: 0x1000, Size: 0x200}, {Addr: 0x1200, Size: 0x200, Requested: 300, State: mr.SpanLive},
			{Addr: 0x1400, Size: 0xc00},
		}},
		{Device: 1, Addr: 0x2000, Size: 0x1000, Paged: true, Spans: []mr.Span{{Addr: 0x2000, Size: 0x1000}}},
	}
	s.Settings = []mr.Settings{{Device: 1, Backing: "pages", Text: "a:b", CollectionThreshold: 0.5, MaxSize: 99}}
	return s
}

func TestReservedMemoryFollowsTheRecordsOfSegments(t *testing.T) {
	tr, err := trace.FromSnapshot(snapshotWithSegments(), trace.ReadOptions{})
	require.NoError(t, err)
	var levels []int64
	for _, level := range tr.Reserved {
		levels = append(levels, level.Bytes)
	}
	assert.Equal(t, []int64{0, 0x1000, 0x4000, 0x3000, 0x2000}, levels)
	assert.Equal(t, []string{"allocate 4096@0x1000 s-1", "free 4096@0x1000 s-1", "allocate 300@0x1200 s-1"}, story(tr))
	assert.Empty(t, tr.Warnings)
	checkConversions(t, tr)
	checkViewerRules(t, tr)
}

func TestAWrittenSnapshotHasSegmentEntriesPoolsAnnotationsAndSettings(t *testing.T) {
	var file bytes.Buffer
	require.NoError(t, trace.WriteSnapshot(t.Context(), &file, snapshotWithSegments()))
	converted := written(t, mustRead(t, file.String()), trace.PyTorchSnapshot)
	decode := func(text string) (*pickle.Doc, func(pickle.Value, string) pickle.Value) {
		doc, err := pickle.Decode(bufio.NewReader(strings.NewReader(text)), nil)
		require.NoError(t, err)
		return doc, func(dict pickle.Value, key string) pickle.Value { return doc.Get(dict, doc.Key(key)) }
	}
	for _, text := range []string{file.String(), converted} {
		doc, get := decode(text)
		pool, _ := doc.Int(doc.Items(get(doc.Items(get(doc.Root, "segments"))[0], "segment_pool_id"))[1])
		assert.EqualValues(t, 7, pool)
	}

	doc, get := decode(file.String())
	var actions []string
	for _, entry := range doc.Items(doc.Items(get(doc.Root, "device_traces"))[1]) {
		actions = append(actions, doc.Text(get(entry, "action")))
	}
	assert.Equal(t, []string{
		"segment_alloc", "segment_map", "alloc", "segment_unmap", "snapshot", "segment_free",
		"free_requested", "free_completed", "alloc",
	}, actions)
	annotations := doc.Items(get(doc.Root, "external_annotations"))
	require.Len(t, annotations, 1)
	assert.Equal(t, "step 1", doc.Text(get(annotations[0], "name")))
	settings := get(doc.Root, "allocator_settings")
	assert.Equal(t, "a:b", doc.Text(get(settings, "PYTORCH_CUDA_ALLOC_CONF")))
	assert.Equal(t, pickle.True, get(settings, "expandable_segments"))
	maxSize, _ := doc.Int(get(doc.Items(get(settings, "gpumr_devices"))[0], "max_size"))
	assert.EqualValues(t, 99, maxSize)
}

func TestWriteSnapshotRefusesBadInput(t *testing.T) {
	var file bytes.Buffer
	assert.ErrorContains(t, trace.WriteSnapshot(t.Context(), nil, mr.Snapshot{}), "writer is nil")
	assert.ErrorContains(t, trace.WriteSnapshot(t.Context(), &file, mr.Snapshot{Segments: []mr.Segment{{Size: -1}}}),
		"negative size")
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, trace.WriteSnapshot(ended, &file, snapshotWithSegments()), context.Canceled)

	require.NoError(t, trace.WriteSnapshot(t.Context(), &file, mr.Snapshot{}))
	assert.Empty(t, mustRead(t, file.String()).Events)
}
