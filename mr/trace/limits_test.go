package trace_test

import (
	"context"
	"errors"
	"io"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/trace"
)

// endless repeats its text for ever.
type endless struct {
	text string
	at   int
}

func (e *endless) Read(p []byte) (int, error) {
	n := copy(p, e.text[e.at:])
	e.at = (e.at + n) % len(e.text)
	return n, nil
}

func forever(start, repeated string) io.Reader {
	return io.MultiReader(strings.NewReader(start), &endless{text: strings.Repeat(repeated, 1+4096/len(repeated))})
}

// allocatedBy returns the bytes that f allocates. Tests that use it must not be parallel.
func allocatedBy(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestBombsAreRefusedInBoundedMemory(t *testing.T) {
	crowded := with(pySegment(0, 0), pyDict{"blocks": pyRepeat{pyDict{"size": 0, "state": "inactive"}, 9999}})
	opts := trace.ReadOptions{MaxEvents: 20_000}
	frame := "\x95" + strings.Repeat("\x00", 8)
	for name, bomb := range map[string]io.Reader{
		"blank lines":     forever(logHeader, "\n"),
		"endless row":     forever(logHeader, "1"),
		"open quote":      forever(logHeader+`"`, "a\n"),
		"rows":            forever(logHeader, "1,0:0:0,free,1,1,0\n"),
		"empty rows":      forever(logHeader, ",,,,,\n"),
		"JSON nesting":    forever(`{"traceEvents":`, "["),
		"JSON string":     forever(`{"traceEvents":[{"name":"`, "a"),
		"memory events":   forever("[", memoryEvent("1", `"Bytes": 1`)+","),
		"pickle nesting":  forever("\x80\x04", "]("),
		"pickle lists":    forever("\x80\x04", "]"),
		"declared length": strings.NewReader("\x80\x04X\xff\xff\xff\xffabc"),
		"gzip":            forever(gzipped("\x80\x04"), gzipped(strings.Repeat(frame, 1<<17))),
		"memo":            strings.NewReader(pickled(pyRepeat{crowded, 9999})),
	} {
		var err error
		allocated := allocatedBy(func() { _, err = trace.Read(t.Context(), bomb, opts) })
		require.ErrorIs(t, err, trace.ErrTooLarge, name)
		assert.Less(t, allocated, uint64(256<<20), name)
	}
}

func TestSharedDictCannotMultiplyTheWork(t *testing.T) {
	wide := pyEntry("snapshot", 0, 0)
	for i := range 3000 {
		wide["a"+string(rune('a'+i))] = 0
	}
	err := readError(t, pickled(pyDict{"segments": pyList{}, "device_traces": pyList{pyRepeat{wide, 100_000}}}))
	require.ErrorIs(t, err, trace.ErrTooLarge)
	assert.ErrorContains(t, err, "shared objects")
}

func TestSharedStackIsConvertedOnce(t *testing.T) {
	deep := with(pyEntry("oom", 0, 1), pyDict{"frames": pyRepeat{pyFrames[0], 50_000}})
	data := pickled(pyDict{"segments": pyList{}, "device_traces": pyList{pyRepeat{deep, 50_000}}})
	var tr *trace.Trace
	assert.Less(t, allocatedBy(func() { tr = mustRead(t, data) }), uint64(32<<20))
	assert.Equal(t, 50_000*50_000, tr.Source.TraceFrames)
}

func TestLimitsAreExact(t *testing.T) {
	try := func(opts trace.ReadOptions) error {
		_, err := trace.Read(t.Context(), strings.NewReader(gzipped(cleanLog)), opts)
		return err
	}
	size := int64(len(cleanLog))
	require.NoError(t, try(trace.ReadOptions{MaxEvents: 4, MaxBytes: size}))
	require.ErrorIs(t, try(trace.ReadOptions{MaxEvents: 3}), trace.ErrTooLarge)
	require.ErrorIs(t, try(trace.ReadOptions{MaxBytes: size - 1}), trace.ErrTooLarge)
	require.ErrorContains(t, try(trace.ReadOptions{MaxBytes: -1}), "negative")
}

func TestMemoryGrowsNoFasterThanTheInput(t *testing.T) {
	for name, generate := range generators(t) {
		small, large := generate(1500), generate(15_000)
		assert.Less(t, allocatedBy(func() { mustRead(t, large) }), 10*allocatedBy(func() { mustRead(t, small) }), name)
	}
}

func TestReadReportsProgressAndStopsWhenCancelled(t *testing.T) {
	packed := gzipped(generatedLog(5000))
	var seen []int64
	_, err := trace.Read(t.Context(), strings.NewReader(packed), trace.ReadOptions{
		Progress: func(n int64) { seen = append(seen, n) },
	})
	require.NoError(t, err)
	require.Greater(t, len(seen), 1)
	assert.IsIncreasing(t, seen)
	assert.EqualValues(t, len(packed), seen[len(seen)-1])

	for _, r := range []io.Reader{forever(logHeader, ",\n"), forever("[{}", " "), forever("\x80\x04", "\x80\x04")} {
		ctx, cancel := context.WithCancel(t.Context())
		_, err := trace.Read(ctx, r, trace.ReadOptions{Progress: func(n int64) {
			if n > 200_000 {
				cancel()
			}
		}})
		require.ErrorIs(t, err, context.Canceled)
		cancel()
	}
}

func TestReadErrorIsNeverTakenForTheEnd(t *testing.T) {
	broken := errors.New("disk on fire")
	for _, start := range []string{
		"", cleanLog, generatedLog(5000), gzipped(cleanLog)[:40], sampleProfile, sampleSnapshot,
	} {
		r := io.MultiReader(strings.NewReader(start), iotest.ErrReader(broken))
		_, err := trace.Read(t.Context(), r, trace.ReadOptions{})
		require.ErrorIs(t, err, broken)
	}
	_, err := trace.Read(t.Context(), nil, trace.ReadOptions{})
	require.ErrorContains(t, err, "nil")
}

// fuzzRead checks that whatever is accepted can be written and read back as the same work.
func fuzzRead(f *testing.F, seeds ...string) {
	for _, seed := range seeds {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data string) {
		tr, err := trace.Read(t.Context(), strings.NewReader(data), trace.ReadOptions{MaxEvents: 1000})
		if err == nil && tr.Summary().PeakLive < 1<<40 {
			checkConversions(t, tr)
		}
	})
}

func FuzzRMMLog(f *testing.F) { fuzzRead(f, cleanLog, strings.ReplaceAll(cleanLog, ",", ";")) }

func FuzzMinimalloc(f *testing.F) {
	fuzzRead(f, "id,lower,upper,size\nb,3,9,8\na,0,3,4\n", "buffer,start,end,size,alignment,gaps\nb,3,9,8,4,4-5\n")
}

func FuzzProfile(f *testing.F) { fuzzRead(f, sampleProfile, "["+memoryEvent("1", `"Bytes": -1`)+"]") }

func FuzzSnapshot(f *testing.F) { fuzzRead(f, sampleSnapshot, pySnapshot(nil, pyEntry("alloc", 1, 1))) }
