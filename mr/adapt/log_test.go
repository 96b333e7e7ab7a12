package adapt_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/trace"
)

// obsLog returns a logger, and a function that takes the lines logged so far, without their times.
func obsLog(t *testing.T, level slog.Leveler) (*slog.Logger, func() []map[string]any) {
	var text bytes.Buffer
	return slog.New(slog.NewJSONHandler(&text, &slog.HandlerOptions{Level: level})), func() (lines []map[string]any) {
		for line := range bytes.Lines(text.Bytes()) {
			var fields map[string]any
			require.NoError(t, json.Unmarshal(line, &fields))
			delete(fields, "time")
			lines = append(lines, fields)
		}
		text.Reset()
		return lines
	}
}

// obsReadBack flushes a CSV sink and reads what it wrote.
func obsReadBack(t *testing.T, csv *adapt.CSV, file io.Reader) (*trace.Trace, []trace.Action) {
	require.NoError(t, csv.Flush())
	read, err := trace.Read(t.Context(), file, trace.ReadOptions{})
	require.NoError(t, err)
	assert.Empty(t, read.Warnings)
	var actions []trace.Action
	for _, e := range read.Events {
		actions = append(actions, e.Action)
	}
	return read, actions
}

func TestLogFollowsTheLevelAndKeepsLabelsAsText(t *testing.T) {
	r, s := obsDevice(t)
	var level slog.LevelVar
	logger, lines := obsLog(t, &level)
	const label = "a\"b\nc"
	o := adapt.Observe(r, adapt.LogSink(logger)).Label(label)

	obsTake(t, o, 10, s)
	o.Annotate("warm")
	assert.Equal(t, []map[string]any{
		{"level": "INFO", "msg": "annotate", "kind": "device", "device": 0.0, "label": "warm"},
	}, lines())

	level.Set(slog.LevelDebug)
	l := mr.Layout{Size: 1000, Align: 512}
	p, err := o.Allocate(l, s)
	require.NoError(t, err)
	assert.Equal(t, []map[string]any{{
		"level": "DEBUG", "msg": "allocate", "kind": "device", "device": 0.0, "ptr": fmt.Sprintf("%#x", uintptr(p)),
		"size": 1000.0, "align": 512.0, "stream": float64(s.ID()), "label": label,
	}}, lines())
	require.NoError(t, o.Deallocate(p, l, s))
	assert.Equal(t, "free", lines()[0]["msg"])

	level.Set(slog.LevelWarn)
	err = o.Deallocate(p, l, s)
	assert.Subset(t, lines()[0], map[string]any{"level": "WARN", "msg": "free failure", "error": err.Error()})
}

func TestARefusalAndEachStreamSurviveInTheLogAndTheTrace(t *testing.T) {
	const mib = 1 << 20
	upstream, a := obsDevice(t)
	b := mrtest.Stream(t, a.Device())
	p, err := pool.New(upstream, pool.Options{MaxSize: 4 * mib})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	var file bytes.Buffer
	csv := adapt.NewCSV(&file)
	logger, lines := obsLog(t, slog.LevelWarn)
	r := adapt.Log(adapt.Observe(p, csv), logger)

	x, err := r.Allocate(mr.Layout{Size: 3 * mib}, a)
	require.NoError(t, err)
	_, err = r.Allocate(mr.Layout{Size: 2 * mib}, b)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	require.NoError(t, errors.Join(b.WaitStream(a), r.Deallocate(x, mr.Layout{Size: 3 * mib}, b)))
	require.NoError(t, b.Synchronize(t.Context()))
	obsTake(t, r, mib, nil)

	assert.Equal(t, []map[string]any{{
		"level": "WARN", "msg": "allocate failure", "kind": "device", "device": 0.0,
		"size": float64(2 * mib), "stream": float64(b.ID()), "error": err.Error(),
	}}, lines())
	read, actions := obsReadBack(t, csv, &file)
	require.Equal(t, []trace.Action{trace.Allocate, trace.Fail, trace.Free, trace.Allocate}, actions)
	assert.EqualValues(t, 2*mib, read.Events[1].Size)
	for i, s := range []*mr.Stream{a, b, b} {
		assert.EqualValues(t, s.ID(), read.Streams[read.Events[i].Stream])
	}
	assert.EqualValues(t, trace.NilStream, read.Events[3].Stream)
}

func TestCSVReplaysWhateverWentWrong(t *testing.T) {
	r, s := obsDevice(t)
	o := adapt.Observe(r)
	_, freeEarlier := obsTake(t, o, 10, s)
	var file bytes.Buffer
	csv := adapt.NewCSV(&file)
	o.Attach(csv)

	freeEarlier()
	p, free := obsTake(t, o, 1000, s)
	require.Error(t, o.Deallocate(p, mr.Layout{Size: 7}, s))
	require.Error(t, o.Deallocate(p+256, mr.Layout{Size: 1000}, s))
	_, err := o.Allocate(mr.Layout{Size: -1}, s)
	require.Error(t, err)
	free()
	require.Error(t, o.Deallocate(p, mr.Layout{Size: 1000}, s))

	read, actions := obsReadBack(t, csv, &file)
	assert.Equal(t, []trace.Action{trace.Allocate, trace.Free, trace.Allocate, trace.Free}, actions)
	assert.EqualValues(t, 1000, read.Summary().PeakLive)
	assert.Zero(t, read.Summary().FinalLive)
}

func TestABrokenCSVFileFailsFlushAndNoAllocation(t *testing.T) {
	reader, writer := io.Pipe()
	full := errors.New("the disk is full")
	require.NoError(t, reader.CloseWithError(full))
	csv, homeless := adapt.NewCSV(writer), adapt.NewCSV(nil)
	o := adapt.Observe(obsInstant{}, csv, homeless)
	for range 200 {
		obsTake(t, o, 1, nil)
	}
	assert.ErrorIs(t, csv.Flush(), full)
	assert.ErrorContains(t, homeless.Flush(), "no writer")
}

func TestCSVMakesUpForAFreeMissedWhileDetached(t *testing.T) {
	var file bytes.Buffer
	csv, o := adapt.NewCSV(&file), adapt.Observe(obsInstant{})
	for _, size := range []int{100, 50} {
		detach := o.Attach(csv)
		_, free := obsTake(t, o, size, nil)
		detach()
		free()
	}
	require.NoError(t, csv.Flush())
	assert.Regexp(t, `,allocate,0x100,100,.*\n.*,free,0x100,100,.*\n.*,allocate,0x100,50,`, file.String())
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(b []byte) (int, error) { return f(b) }

func TestTheWriterOfACSVLogMayUseTheResource(t *testing.T) {
	var r obsResource
	var log bytes.Buffer
	pairs, l := 0, mr.Layout{Size: 8}
	pair := func() {
		pairs++
		require.NoError(t, r.Deallocate(must.Get(r.Allocate(l, nil)), l, nil))
	}
	inWriter := pair
	csv := adapt.NewCSV(writerFunc(func(rows []byte) (int, error) {
		inWriter()
		return log.Write(rows)
	}))
	r = adapt.Observe(clearable(), csv)
	for range 200 {
		pair()
	}
	inWriter = func() {}
	require.NoError(t, csv.Flush())
	assert.Greater(t, pairs, 200)
	assert.Equal(t, 1+2*pairs, bytes.Count(log.Bytes(), []byte("\n")))
}
