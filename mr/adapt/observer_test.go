package adapt_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
)

type obsResource = mr.MemoryResource[device.Ptr]

// obsTape is a sink that keeps every record.
type obsTape struct {
	detail  adapt.Detail
	records []mr.Record
}

func newObsTape() *obsTape { return &obsTape{detail: adapt.PlainRecord} }

func (t *obsTape) Wants(mr.Action, driver.Addr, int) adapt.Detail { return t.detail }

func (t *obsTape) Record(r mr.Record) { t.records = append(t.records, r) }

func obsActions(records []mr.Record) (actions []mr.Action) {
	for _, r := range records {
		actions = append(actions, r.Action)
	}
	return actions
}

// obsTake allocates a block, and returns it with a repeatable free that also runs when the test ends.
func obsTake[P mr.Pointer](t testing.TB, r mr.MemoryResource[P], size int, s *mr.Stream) (P, func()) {
	t.Helper()
	p, err := r.Allocate(mr.Layout{Size: size}, s)
	require.NoError(t, err)
	free := sync.OnceFunc(func() { assert.NoError(t, r.Deallocate(p, mr.Layout{Size: size}, s)) })
	t.Cleanup(free)
	return p, free
}

// obsDevice returns plain memory of a simulated device, and one of its streams.
func obsDevice(t testing.TB) (obsResource, *mr.Stream) {
	dev, _ := mrtest.Device(t)
	return device.New(dev), mrtest.Stream(t, dev)
}

// obsInstant is a resource that costs nothing.
type obsInstant struct{}

func (obsInstant) Allocate(mr.Layout, *mr.Stream) (device.Ptr, error) { return 256, nil }
func (obsInstant) Deallocate(device.Ptr, mr.Layout, *mr.Stream) error { return nil }

func TestObservingAdaptorsKeepTheContract(t *testing.T) {
	verbose := slog.New(slog.NewJSONHandler(io.Discard, &slog.HandlerOptions{Level: slog.LevelDebug}))
	for name, wrap := range map[string]func(obsResource) obsResource{
		"idle observer": func(r obsResource) obsResource { return adapt.Observe(r) },
		"log":           func(r obsResource) obsResource { return adapt.Log(r, verbose) },
		"sinks": func(r obsResource) obsResource {
			return adapt.Observe(r, adapt.NewCSV(io.Discard), &adapt.History{}, &adapt.Tracker{}).Label("all")
		},
		"counter": func(r obsResource) obsResource { return adapt.Count(r) },
		"retry": func(r obsResource) obsResource {
			return adapt.Retry(r, 2, func(*mr.OutOfMemoryError) bool { return true })
		},
		"inject": func(r obsResource) obsResource { return adapt.Inject(r, adapt.Faults{}) },
	} {
		t.Run(name, func(t *testing.T) {
			build := func(_ testing.TB, r obsResource) obsResource { return wrap(r) }
			mrtest.Check(t, device.New, build, mrtest.Options{})
		})
	}
	t.Run("prefetch and advice", func(t *testing.T) {
		type resource = mr.MemoryResource[managed.Ptr]
		mrtest.Check(t, managed.New, func(_ testing.TB, r resource) resource {
			return adapt.Prefetch(adapt.Advise(r, managed.ReadMostly, managed.OnDevice), managed.OnDevice)
		}, mrtest.Options{})
	})
}

func TestObserverRecordsEachCall(t *testing.T) {
	devices, _ := mrtest.Devices(t, sim.Config{Devices: 2, Capacity: 1 << 20})
	s, tape := mrtest.Stream(t, devices[1]), newObsTape()
	o := adapt.Observe(device.New(devices[1]), tape)

	_, freeEmpty := obsTake(t, o, 0, s)
	freeEmpty()
	p, free := obsTake(t, o, 1000, s)
	_, refusal := o.Allocate(mr.Layout{Size: 2 << 20}, nil)
	badFree := o.Deallocate(p, mr.Layout{Size: 1}, s)
	o.Annotate("step 2")
	free()

	require.Equal(t, []mr.Action{mr.Allocated, mr.AllocateFailed, mr.Freed, mr.FreeFailed, mr.Annotated, mr.Freed},
		obsActions(tape.records))
	first := tape.records[0]
	assert.False(t, first.Time.IsZero())
	assert.Equal(t, mr.Record{
		Action: mr.Allocated, Time: first.Time, Kind: mr.DeviceMemory, Device: 1,
		Addr: driver.Addr(p), Layout: mr.Layout{Size: 1000}, Stream: s.ID(),
	}, first)
	assert.ErrorIs(t, refusal, mr.ErrOutOfMemory)
	assert.Equal(t, refusal, tape.records[1].Err)
	assert.ErrorIs(t, badFree, mr.ErrInvalidLayout)
	assert.Equal(t, badFree, tape.records[3].Err)
	assert.Equal(t, "step 2", tape.records[4].Label)
}

func TestSinksComeAndGo(t *testing.T) {
	o := adapt.Observe(obsInstant{}, nil, adapt.SinkFunc(nil))
	var first, second int
	detachFirst := o.Attach(adapt.SinkFunc(func(mr.Record) { first++ }))
	o.Annotate("first")
	var detachSecond func()
	detachSecond = o.Attach(adapt.SinkFunc(func(mr.Record) { second++; detachSecond() }))
	o.Annotate("both")
	o.Annotate("first")
	detachFirst()
	detachFirst()
	o.Annotate("neither")
	assert.Equal(t, [2]int{3, 1}, [2]int{first, second})
}

func TestSinksCanBeAttachedUnderLoad(t *testing.T) {
	r, s := obsDevice(t)
	tracker := &adapt.Tracker{}
	o := adapt.Observe(r, tracker)
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			for range 100 {
				detach, end := o.Attach(&adapt.History{}), o.LabelStream(s, "load")
				p, err := o.Allocate(mr.Layout{Size: 64}, s)
				assert.NoError(t, errors.Join(err, o.Deallocate(p, mr.Layout{Size: 64}, s)))
				detach()
				end()
			}
		})
	}
	group.Wait()
	assert.NoError(t, tracker.Leaks())
	_, attached := adapt.SinkOf[*adapt.History](o)
	assert.False(t, attached)
}

func TestOnlySinksThatAskGetStacks(t *testing.T) {
	deaf, plain, curious := &obsTape{}, newObsTape(), &obsTape{detail: adapt.RecordWithStack}
	obsTake(t, adapt.Observe(obsInstant{}, deaf, curious, deaf, plain), 1, nil)
	assert.Empty(t, deaf.records)
	assert.Nil(t, plain.records[0].Stack)
	assert.Contains(t, curious.records[0].Stack.String(), "obsTake")
}

func TestSinkOfSearchesEveryObserver(t *testing.T) {
	history := &adapt.History{}
	r := adapt.Log(adapt.Count(adapt.Observe(obsInstant{}, &adapt.Tracker{}, history)), slog.New(slog.DiscardHandler))
	found, ok := adapt.SinkOf[*adapt.History](r)
	assert.True(t, ok)
	assert.Same(t, history, found)
	_, ok = adapt.SinkOf[*adapt.CSV](r)
	assert.False(t, ok)
}

func TestLabelsReachRecordsThroughOtherLayers(t *testing.T) {
	r, s := obsDevice(t)
	tape := newObsTape()
	o := adapt.Observe(r, tape)
	scope := adapt.NewScope(adapt.Limit(o.Label("tenant").Label("").Label("chat"), 1<<20), s)
	defer scope.End()
	labelOf := func(r obsResource, s *mr.Stream) string {
		_, free := obsTake(t, r, 1, s)
		defer free()
		return tape.records[len(tape.records)-1].Label
	}

	assert.Equal(t, "tenant/chat", labelOf(scope, s))
	endPrefill := o.LabelStream(s, "prefill")
	endAttention := o.LabelStream(s, "attention")
	assert.Equal(t, "tenant/chat/attention", labelOf(scope, s))
	assert.Empty(t, labelOf(o, nil), "another stream")
	endAttention()
	endAttention()
	assert.Equal(t, "prefill", labelOf(o, s))
	endPrefill()
	assert.Empty(t, labelOf(o, s))
}

func TestAnObserverThatNobodyHearsAllocatesNothing(t *testing.T) {
	for name, r := range map[string]obsResource{
		"no sink":   adapt.Observe(obsInstant{}),
		"level off": adapt.Log(obsInstant{}, slog.New(slog.NewTextHandler(io.Discard, nil))),
		"counter":   adapt.Count(obsInstant{}),
	} {
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			p, _ := r.Allocate(mr.Layout{Size: 1}, nil)
			_ = r.Deallocate(p, mr.Layout{Size: 1}, nil)
		}), name)
	}
}

func TestOutOfMemoryObserverRunsBeforeTheErrorWithNoLockHeld(t *testing.T) {
	r, s := obsDevice(t)
	history := &adapt.History{}
	o := adapt.Observe(adapt.Limit(r, 4096), history, adapt.OnOutOfMemory(nil))
	var seen []*mr.OutOfMemoryError
	detach := o.Attach(adapt.OnOutOfMemory(func(refusal *mr.OutOfMemoryError) {
		seen = append(seen, refusal)
		assert.Equal(t, []mr.Action{mr.AllocateFailed}, obsActions(history.Records()))
		assert.Len(t, adapt.SnapshotOf(o).Records, 2)
	}))
	_, err := o.Allocate(mr.Layout{Size: 8192}, s)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	_, err = o.Allocate(mr.Layout{Size: -1}, s)
	require.ErrorIs(t, err, mr.ErrInvalidLayout)
	detach()
	_, err = o.Allocate(mr.Layout{Size: 8192}, s)
	require.Error(t, err)

	require.Len(t, seen, 1)
	assert.Equal(t, [2]int{8192, 4096}, [2]int{seen[0].Requested, seen[0].Limit})
}

func TestObservingAdaptorsExplainAMissingUpstream(t *testing.T) {
	for _, r := range []obsResource{
		adapt.Log[device.Ptr](nil, nil), adapt.Count[device.Ptr](nil),
		adapt.Retry[device.Ptr](nil, 1, nil), adapt.Inject[device.Ptr](nil, adapt.Faults{}),
	} {
		_, err := r.Allocate(mr.Layout{Size: 1}, nil)
		assert.ErrorContains(t, err, "no upstream")
		assert.ErrorContains(t, r.Deallocate(256, mr.Layout{Size: 1}, nil), "no upstream")
	}
	_, err := adapt.Prefetch(nil, managed.OnDevice).Allocate(mr.Layout{Size: 1}, nil)
	assert.ErrorContains(t, err, "no upstream")
}

func BenchmarkObserver(b *testing.B) {
	for _, c := range []struct {
		name string
		sink adapt.Sink
	}{
		{"idle", nil},
		{"log off", adapt.LogSink(slog.New(slog.NewTextHandler(io.Discard, nil)))},
		{"csv", adapt.NewCSV(io.Discard)},
		{"history", &adapt.History{}},
		{"history without stacks", adapt.NewHistory(adapt.HistoryOptions{Stacks: adapt.NoStacks})},
		{"tracker", &adapt.Tracker{}},
	} {
		b.Run(c.name, func(b *testing.B) {
			var r obsResource = adapt.Observe(obsInstant{}, c.sink)
			for b.Loop() {
				p, _ := r.Allocate(mr.Layout{Size: 4096}, nil)
				_ = r.Deallocate(p, mr.Layout{Size: 4096}, nil)
			}
		})
	}
}

func TestOutOfMemoryObserverIgnoresARefusalThatWaitingCures(t *testing.T) {
	wait, calls := func(context.Context) error { return nil }, 0
	o := adapt.Observe(adapt.Inject(obsInstant{}, adapt.Faults{Allocate: func(call int, _ mr.Layout) error {
		curable := &mr.OutOfMemoryError{Wait: wait}
		return map[int]error{1: curable, 3: curable, 4: curable, 5: mr.ErrOutOfMemory}[call]
	}}), adapt.OnOutOfMemory(func(*mr.OutOfMemoryError) { calls++ }))
	_, err := mr.AllocateContext(t.Context(), o, mr.Layout{Size: 1}, nil)
	require.NoError(t, err)
	assert.Zero(t, calls)
	_, err = mr.AllocateContext(t.Context(), o, mr.Layout{Size: 1}, nil)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	assert.Equal(t, 1, calls)
}
