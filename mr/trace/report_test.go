package trace_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/testtraces"
	"github.com/gpumr/gpumr/mr/trace"
	"github.com/gpumr/gpumr/mr/trace/internal/report"
)

// A column is a [report.Column], read back.
type column []int64

func (c *column) UnmarshalJSON(text []byte) error {
	var encoded struct{ Packed []byte }
	if err := json.Unmarshal(text, &encoded); err != nil {
		return err
	}
	zip, err := gzip.NewReader(bytes.NewReader(encoded.Packed))
	if err != nil {
		return err
	}
	deltas, err := io.ReadAll(zip)
	for last := int64(0); len(deltas) > 0; {
		delta, n := binary.Varint(deltas)
		last += delta
		*c, deltas = append(*c, last), deltas[n:]
	}
	return err
}

type reported struct {
	report.Data
	Blocks     struct{ Start, End, Size, Stream, Holder column } `json:"blocks"`
	Failures   struct{ Event, Stack column }                     `json:"failures"`
	Allocators []struct {
		report.Allocator
		Map *struct {
			report.Map
			Offsets column `json:"offsets"`
		} `json:"map"`
	} `json:"allocators"`
}

func reportOn(t *testing.T, tr *trace.Trace, comparisons ...trace.Comparison) (data reported) {
	var page bytes.Buffer
	require.NoError(t, tr.WriteReport(t.Context(), &page, trace.ReportOptions{Comparisons: comparisons}))
	encoded := regexp.MustCompile(`"application/json">([^<]*)`).FindSubmatch(page.Bytes())[1]
	require.NoError(t, json.Unmarshal(encoded, &data))
	return data
}

// allLive returns a trace that allocates blocks and frees none.
func allLive(blocks ...trace.Event) *trace.Trace {
	for i := range blocks {
		blocks[i].Slot, blocks[i].Stream = int32(i), trace.NilStream
	}
	return &trace.Trace{Events: blocks, Slots: len(blocks)}
}

func TestReportPairsFreesAndClosesWideGaps(t *testing.T) {
	data := reportOn(t, mustRead(t, `Thread,Time,Action,Pointer,Size,Stream
1,00:00:01.000000,allocate,0x7f0000000000,256,0x1
1,00:00:02.000000,allocate,0x1000,512,0x2
1,00:00:03.000000,allocate failure,(nil),999,0x1
1,00:00:04.000000,free,0x7f0000000000,256,0x1
1,00:00:05.000000,allocate,0x1400,128,0x1
`))
	assert.Equal(t, column{0, 1, 4}, data.Blocks.Start)
	assert.Equal(t, column{3, 5, 5}, data.Blocks.End)
	assert.Equal(t, column{256, 512, 128}, data.Blocks.Size)
	assert.Equal(t, "stream 0x2", data.Streams[data.Blocks.Stream[1]])
	assert.Equal(t, column{2}, data.Failures.Event)
	assert.Equal(t, []report.FailedBytes{{Size: 999, Live: 768}}, data.FailedBytes)
	assert.Equal(t, []string{"RMM log"}, data.About)

	placed := data.Allocators[0].Map
	assert.False(t, placed.MadeUp)
	assert.Equal(t, column{0x480, 0, 0x400}, placed.Offsets)
	assert.Equal(t, []report.Band{{Offset: 0, Addr: 0x1000}, {Offset: 0x480, Addr: 0x7f0000000000}}, placed.Bands)
	assert.EqualValues(t, 0x580, placed.Height)
}

func TestReportShowsWhenSegmentsWereReserved(t *testing.T) {
	const gone, kept, size = 1 << 30, 2 << 30, 2 << 20
	data := reportOn(t, mustRead(t, pySnapshot(pyList{pySegment(kept, size)},
		pyEntry("alloc", gone, 512), pyEntry("free_completed", gone, 512),
		pyEntry("segment_free", gone, size), pyEntry("segment_alloc", kept, size),
		pyEntry("alloc", kept, 512), pyEntry("free_completed", kept, 512))))
	assert.Equal(t, []report.ReservedRange{
		{Offset: size, Size: size, Until: 4, Reserved: true},
		{Offset: size, Size: size, Until: 2},
		{Offset: 0, Size: size, Until: 2, Reserved: true},
	}, data.Allocators[0].Map.ReservedRanges)
	assert.EqualValues(t, size, data.Allocators[0].PeakReserved)
}

func TestReportNeverHasReservedBelowLive(t *testing.T) {
	tr := allLive(trace.Event{Size: 10}, trace.Event{Size: 10}, trace.Event{Size: 10})
	tr.Source.UnlistedLive = 5
	tr.Reserved = []trace.Level{{}, {Bytes: 15}, {Event: 1, Bytes: 34}, {Event: 3, Bytes: 35}}
	assert.Equal(t, []report.Level{{Bytes: 15}, {Event: 1, Bytes: report.Unknown}, {Event: 3, Bytes: 35}},
		reportOn(t, tr).Allocators[0].Reserved)

	tr.Reserved = []trace.Level{{Bytes: 34}}
	assert.Zero(t, reportOn(t, tr).Allocators[0].PeakReserved)
}

func TestReportCarriesComparisonsAndNotes(t *testing.T) {
	tr := allLive(trace.Event{Size: 16}, trace.Event{Size: 32})
	tr.Warnings, tr.Source.UnlistedLive = []string{"cut off"}, 3<<20
	data := reportOn(t, tr,
		trace.Comparison{Name: "mapped", Result: trace.Result{Addrs: []uint64{1<<63 + 32, 1 << 63}, PeakReserved: 64}},
		trace.Comparison{Name: "timed", Result: trace.Result{NsPerOp: 9}},
		trace.Comparison{Name: "failed", MinCapacity: 99, Err: errors.New("full")})
	require.Len(t, data.Allocators, 4)
	assert.Equal(t, column{32, 0}, data.Allocators[1].Map.Offsets)
	assert.EqualValues(t, 64, data.Allocators[1].PeakReserved)
	assert.Nil(t, data.Allocators[2].Map)
	assert.Equal(t, report.Allocator{Name: "failed", MinCapacity: 99, Error: "full"}, data.Allocators[3].Allocator)
	assert.Regexp(t, "^cut off A further 3 MiB", strings.Join(data.Notes, " "))
}

func TestReportOnRealFilesHoldsThePeakAndMapsEveryBlock(t *testing.T) {
	t.Parallel()
	for _, name := range []string{
		"snapshot-attention.pickle", "snapshot-lm-late-history.pickle", "snapshot-vllm-no-history.pickle",
		"profiler-norm-hip.json.gz", "minimalloc-a.csv",
	} {
		content, err := os.ReadFile(testtraces.Path(t, "raw/"+name))
		require.NoError(t, err)
		tr := mustRead(t, string(content))
		data := reportOn(t, tr)
		var held, top int64
		for i := range data.Holders {
			assert.NotRegexp(t, "unwind|-packages", data.holderName(i), name)
		}
		placed := data.Allocators[0].Map
		for block, size := range data.Blocks.Size {
			top = max(top, placed.Offsets[block]+size)
			if peak := int64(data.PeakEvent); data.Blocks.Start[block] <= peak && peak < data.Blocks.End[block] {
				held += size
			}
		}
		assert.Equal(t, tr.Summary().PeakLive, held, name)
		assert.LessOrEqual(t, top, placed.Height, name)
		assert.Less(t, placed.Height, 2*held, name)
	}
}

func TestReportWritesNothingAfterAnError(t *testing.T) {
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	var page bytes.Buffer
	tr, none := allLive(trace.Event{Size: 16}), trace.ReportOptions{}
	foreign := trace.ReportOptions{Comparisons: []trace.Comparison{{Result: trace.Result{Addrs: []uint64{1, 2}}}}}

	assert.ErrorContains(t, (*trace.Trace)(nil).WriteReport(t.Context(), &page, none), "trace is nil")
	assert.ErrorContains(t, tr.WriteReport(t.Context(), nil, none), "writer is nil")
	assert.ErrorContains(t, tr.WriteReport(t.Context(), &page, foreign), "2 addresses for 1 events")
	assert.ErrorContains(t, allLive(trace.Event{Size: 1 << 60}).WriteReport(t.Context(), &page, none), "does not fit")
	assert.ErrorIs(t, tr.WriteReport(cancelled, &page, none), context.Canceled)
	assert.Zero(t, page.Len())
}
