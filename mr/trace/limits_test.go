package trace_test

import (
	"context"
	"errors"
	"fmt"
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
		"whitespace":      forever("", " \n"),
		"endless row":     forever(logHeader, "1"),
		"open quote":      forever(logHeader+`"`, "a\n"),
		"rows":            forever(logHeader, "1,0:0:0,free,1,1,0\n"),
		"empty rows":      forever(logHeader, ",,,,,\n"),
		"JSON nesting":    forever(`{"traceEvents":`, "["),
		"JSON string":     forever(`{"traceEvents":[{"name":"`, "a"),
		"memory events":   forever("[", memoryEvent("1", `"Bytes": 1`)+","),
		"pickle nesting":  forever("\x80\x04", "]("),
		"pickle lists":    forever("\x80\x04", "]"),
		"pickle memo":     forever("\x80\x04]", "\x94"),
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

// fillers repeat what gives no event, after the start of a file.
var fillers = map[string][2]string{
	"headers":              {logHeader, logHeader},
	"blank lines":          {logHeader, strings.Repeat("\n", 10_000) + ",\n"},
	"blank rows":           {logHeader, ",\n"},
	"null pointers":        {logHeader, "1,0:0:0,allocate,0,0,0\n"},
	"one row":              {logHeader, "1,0:0:0,allocate,0x10,8,0\n"},
	"no lifetimes":         {"id,lower,upper,size\n", "a,1,1,8\n"},
	"empty events":         {`{"traceEvents": [`, "{},"},
	"numbers":              {"[{},", "1,"},
	"one event":            {"[", `{"ph": "X", "name": "op", "ts": 1},`},
	"one invalid event":    {"[", `{"ph": "X", "name": "\q", "pid": 1, "tid": 1, "ts": 1},`},
	"short invalid events": {"[", `{"ph"},{"ts"},`},
	"one memory event":     {"[", memoryEvent("1", `"Bytes": 1`) + ","},
	"one failure":          {logHeader, "1,0:0:0,allocate failure,0,8,0\n"},
	"invalid JSON":         {"[{?", "}"},
	"spaces in events":     {"[{}", " \n"},
	"spaces before them":   {`{"a": 1`, " \n"},
	"spaces after them":    {sampleProfile, " \n"},
	"NULs":                 {sampleSnapshot, "\x00"},
	"pickle frames":        {"\x80\x04", "\x95" + strings.Repeat("\x00", 8)},
	"pickle appends":       {"\x80\x04]", "(e"},
	"HTML":                 {"<html>", "<!-- a -->"},
	"HTML after a pickle":  {memoryVizPage(sampleSnapshot), "<p>"},
	"NULs in HTML":         {`<html>"base64": "` + paddedBase64(sampleSnapshot), "AAAA"},
}

// readAhead is more than all of Read's buffers hold.
const readAhead = 200 << 10

func TestFillerIsRefusedSoon(t *testing.T) {
	const limit = 256 << 10
	for name, filler := range fillers {
		var consumed int64
		opts := trace.ReadOptions{MaxBytes: 16 * limit, Progress: func(n int64) { consumed = n }}
		_, err := trace.ReadWithFillerLimit(t.Context(), forever(filler[0], filler[1]), opts, limit)
		require.ErrorIs(t, err, trace.ErrTooLarge, name)
		assert.ErrorContains(t, err, "next to no events", name)
		assert.Less(t, consumed, int64(limit+readAhead), name)
	}
}

func TestEventsAccountOnlyForWhatComesBeforeThem(t *testing.T) {
	const limit = 256 << 10
	generate := generators(t)
	files := map[string]string{"page": memoryVizPage(generate[trace.PyTorchSnapshot](20_000))}
	for format := range generate {
		files[string(format)] = generate[format](20_000)
	}
	files[string(trace.Minimalloc)] = generate[trace.Minimalloc](60_000)
	const invalid = `{"ph": "X", "name": "\q", "pid": 1, "tid": 1, "ts": %d},`
	deepStack := `"args": {"Call stack": "` + strings.Repeat("model.py(1): forward;", 2000) + `"}, "ts"`
	for name, format := range map[string]string{
		"valid": `{"ts": %d},`, "large": `{` + deepStack + `: %d},`,
		"invalid": invalid, "large invalid": strings.Replace(invalid, `"ts": %d`, `"ts": %d, `+deepStack+`: 0`, 1),
	} {
		var others strings.Builder
		for i := 0; others.Len() < 2*limit; i++ {
			fmt.Fprintf(&others, format, i)
		}
		files[name+" events first"] = "[" + others.String() + memoryEvent("1", `"Bytes": 1`) + "]"
	}
	for name, file := range files {
		require.Greater(t, len(file), 2*limit, name)
		_, err := trace.ReadWithFillerLimit(t.Context(), strings.NewReader(file), trace.ReadOptions{}, limit)
		require.NoError(t, err, name)
	}

	log := files[string(trace.RMMLog)]
	opts := trace.ReadOptions{MaxBytes: int64(len(log) + limit + readAhead)}
	_, err := trace.ReadWithFillerLimit(t.Context(), forever(log, logHeader), opts, limit)
	require.ErrorContains(t, err, "next to no events")
}

func TestALargeSecondSnapshotIsLeftOutAndNotRefused(t *testing.T) {
	first := pySnapshot(nil, pyEntry("alloc", 8, 8))
	for _, r := range []io.Reader{forever(first, first), forever(memoryVizPage(first)+`"base64": "gA`, "AAAA")} {
		tr, err := trace.ReadWithFillerLimit(t.Context(), r, trace.ReadOptions{}, 256<<10)
		require.NoError(t, err)
		require.Len(t, tr.Warnings, 1)
		assert.Contains(t, tr.Warnings[0], "give each snapshot a file")
	}
}

func TestGzippedFillerIsRefusedByDefault(t *testing.T) {
	const unpacked = 1 << 20
	member := gzipped(strings.Repeat("\x00", unpacked))
	var consumed int64
	opts := trace.ReadOptions{Progress: func(n int64) { consumed = n }}
	_, err := trace.Read(t.Context(), forever(gzipped(sampleSnapshot), member), opts)
	require.ErrorIs(t, err, trace.ErrTooLarge)
	assert.Less(t, consumed, int64(40*len(member)))
}

func TestCancellingStopsGzippedFillerWithinABuffer(t *testing.T) {
	for name, filler := range fillers {
		// One read takes all of this file, so nothing but the unpacking can notice the context.
		file := gzipped(filler[0] + strings.Repeat(filler[1], 300_000/len(filler[1])))
		ctx, cancel := context.WithCancel(t.Context())
		opts := trace.ReadOptions{MaxBytes: readAhead, Progress: func(int64) { cancel() }}
		_, err := trace.Read(ctx, strings.NewReader(file), opts)
		require.ErrorIs(t, err, context.Canceled, name)
		cancel()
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
		`[{"name": "\q`, memoryVizPage(sampleSnapshot),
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

func FuzzSnapshot(f *testing.F) {
	fuzzRead(f, sampleSnapshot, pySnapshot(nil, pyEntry("alloc", 1, 1)), memoryVizPage(sampleSnapshot))
}
