package trace_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/trace"
)

// replayable reads rows of "action,pointer,size,stream", the first of which is on line 2.
func replayable(t *testing.T, rows ...string) *trace.Trace {
	t.Helper()
	const prefix = "\n1,00:00:00.000000,"
	text := "Thread,Time,Action,Pointer,Size,Stream" + prefix + strings.Join(rows, prefix) + "\n"
	tr, err := trace.Read(t.Context(), strings.NewReader(text), trace.ReadOptions{})
	require.NoError(t, err)
	return tr
}

func replayPool(t *testing.T, dev *mr.Device, maxSize int) *pool.Pool[device.Ptr] {
	t.Helper()
	p, err := pool.New(device.New(dev), pool.Options{MaxSize: maxSize})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Close(), "a replay leaves nothing live") })
	return p
}

func TestReplayMakesEachCallAndFreesLeftoversOldestFirst(t *testing.T) {
	dev, _ := mrtest.Device(t)
	var calls []string
	streams := map[mr.StreamID]int{0: 0}
	r := adapt.Observe(replayPool(t, dev, 0), adapt.SinkFunc(func(r mr.Record) {
		if _, seen := streams[r.Stream]; !seen {
			streams[r.Stream] = len(streams)
		}
		calls = append(calls, fmt.Sprint(r.Action, " ", r.Layout.Size, " on ", streams[r.Stream]))
	}))
	tr := replayable(t, "allocate,0x1000,10,0", "allocate,0x2000,20,0x7", "allocate failure,(nil),99,0",
		"free,0x1000,10,0x7", "allocate,0x1000,30,0")
	result, err := trace.Replay(t.Context(), tr, r, trace.ReplayOptions{WarmPasses: 1})
	require.NoError(t, err)
	require.Equal(t, 1, result.WarmPasses)
	pass := []string{
		"allocate 10 on 1", "allocate 20 on 2", "free 10 on 2", "allocate 30 on 1", "free 20 on 2", "free 30 on 1",
	}
	require.Equal(t, append(pass, pass...), calls, "handle 0 is a stream, and not host order")
}

func TestReplayKeepsAlignment(t *testing.T) {
	tr, err := trace.Read(t.Context(),
		strings.NewReader("id,lower,upper,size,alignment\na,0,2,8,1\nb,1,2,8,65536\n"), trace.ReadOptions{})
	require.NoError(t, err)
	dev, _ := mrtest.Device(t)
	result, err := trace.Replay(t.Context(), tr, replayPool(t, dev, 0), trace.ReplayOptions{Timeline: true})
	require.NoError(t, err)
	require.NotZero(t, result.Addrs[1])
	require.Zero(t, result.Addrs[1]%65536)
}

// writing has work on the allocation's stream use every block, so that the simulator sees a free that is too early.
type writing struct {
	*pool.Pool[device.Ptr]
}

func (w writing) Allocate(l mr.Layout, s *mr.Stream) (device.Ptr, error) {
	p, err := w.Pool.Allocate(l, s)
	if err != nil {
		return 0, err
	}
	view, err := mr.ViewOf[byte](w.Device(), p, l.Size)
	return p, errors.Join(err, view.Fill(1, s))
}

func TestReplayOrdersAFreeAfterItsAllocationsStream(t *testing.T) {
	for name, stream := range map[string]int32{"another stream": 1, "host order": trace.NilStream} {
		t.Run(name, func(t *testing.T) {
			dev, gpu := mrtest.Device(t)
			tr := &trace.Trace{Slots: 1, Streams: []uint64{1, 2}}
			for range 3 {
				tr.Events = append(tr.Events,
					trace.Event{Size: 256}, trace.Event{Size: 256, Action: trace.Free, Stream: stream},
					trace.Event{Size: 256, Stream: stream}, trace.Event{Size: 256, Action: trace.Free, Stream: stream})
			}
			_, err := trace.Replay(t.Context(), tr, writing{replayPool(t, dev, 0)}, trace.ReplayOptions{})
			require.NoError(t, err)
			require.NoError(t, gpu.Err())
		})
	}
}

func TestReplayCountsOnlyTheResourcesWarmDriverCalls(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	opts := trace.ReplayOptions{WarmPasses: 3, DriverCalls: gpu.Calls}
	async, err := device.NewAsync(dev, device.AsyncOptions{})
	require.NoError(t, err)
	defer async.Close()
	result, err := trace.Replay(t.Context(), replayable(t, "allocate,0x1000,8,1", "allocate,0x2000,8,1",
		"allocate,0x3000,8,1", "free,0x1000,8,0x5", "free,0x2000,8,0x5"), async, opts)
	require.NoError(t, err)
	require.Equal(t, 1.0, result.DriverCallsPerOp)
	require.Equal(t, 1+opts.WarmPasses, gpu.CallsTo(sim.CallWait), "one wait a pass covers both frees")

	result, err = trace.Replay(t.Context(), replayable(t, "allocate,0x1000,8,1"), replayPool(t, dev, 0), opts)
	require.NoError(t, err)
	require.Zero(t, result.DriverCallsPerOp)
	require.EqualValues(t, 2<<20, result.PeakReserved)
}

func TestReplayTimelineFollowsTheColdPass(t *testing.T) {
	tr := replayable(t, "allocate,0x1000,1000,0", "allocate failure,(nil),9,0", "allocate,0x2000,24,0",
		"free,0x1000,1000,0")
	result, err := trace.Replay(t.Context(), tr, host.New(), trace.ReplayOptions{Timeline: true, WarmPasses: 1})
	require.NoError(t, err)
	levels := result.Reserved
	require.Len(t, levels, 3)
	require.Equal(t, []int{0, 2, 3}, []int{levels[0].Event, levels[1].Event, levels[2].Event})
	require.Equal(t, result.PeakReserved, levels[1].Bytes)
	require.Equal(t, []uint64{result.Addrs[0], 0, result.Addrs[2], result.Addrs[0]}, result.Addrs)
	require.NotEqual(t, result.Addrs[0], result.Addrs[2])
}

func TestReplayNamesTheRowThatFailedAndLeavesNothing(t *testing.T) {
	tr := replayable(t, "allocate,0x1000,256,0", "allocate,0x2000,512,0", "free,0x1000,256,0")
	at := func(call int, err error) func(int, mr.Layout) error {
		return func(n int, _ mr.Layout) error { return map[int]error{call: err}[n] }
	}
	for want, faults := range map[string]adapt.Faults{
		"line 3: allocating 512 B: ":                 {Allocate: at(2, mr.ErrDeviceLost)},
		"in warm pass 1, line 2: allocating 256 B: ": {Allocate: at(3, mr.ErrDeviceLost)},
		"line 4: freeing 256 B: ":                    {Deallocate: at(1, mr.ErrDeviceLost)},
	} {
		for _, timeline := range []bool{false, true} {
			dev, _ := mrtest.Device(t)
			r := adapt.Inject(replayPool(t, dev, 0), faults)
			_, err := trace.Replay(t.Context(), tr, r, trace.ReplayOptions{WarmPasses: 1, Timeline: timeline})
			require.ErrorIs(t, err, mr.ErrDeviceLost)
			require.True(t, strings.HasPrefix(err.Error(), want), err)
		}
	}
}

func TestReplayWaitsWhereThatHelps(t *testing.T) {
	waited := false
	r := adapt.Inject(host.New(), adapt.Faults{Allocate: func(int, mr.Layout) error {
		if waited {
			return nil
		}
		return &mr.OutOfMemoryError{Wait: func(context.Context) error { waited = true; return nil }}
	}})
	_, err := trace.Replay(t.Context(), replayable(t, "allocate,0x1000,256,0"), r, trace.ReplayOptions{})
	require.NoError(t, err)
	require.True(t, waited)
}

func TestReplayStopsWithinAPassWhenCancelled(t *testing.T) {
	dev, _ := mrtest.Device(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var reports []float64
	_, err := trace.Replay(ctx, trace.GenerateTraining(12), replayPool(t, dev, 0), trace.ReplayOptions{
		Progress: func(_ int, done float64) { reports = append(reports, done); cancel() },
	})
	require.ErrorIs(t, err, context.Canceled)
	require.Len(t, reports, 1)
	require.Less(t, reports[0], 1.0)
}

func TestReplayRefusesBadArguments(t *testing.T) {
	warm := trace.ReplayOptions{WarmPasses: 1}
	_, err := trace.Replay(t.Context(), nil, host.New(), warm)
	require.ErrorContains(t, err, "trace is nil")
	_, err = trace.Replay[device.Ptr](t.Context(), &trace.Trace{}, nil, warm)
	require.ErrorContains(t, err, "resource is nil")
	_, err = trace.Replay(t.Context(), &trace.Trace{Events: []trace.Event{{Size: 1, Stream: 3}}}, host.New(), warm)
	require.ErrorContains(t, err, "that the trace lacks")
	result, err := trace.Replay(t.Context(), &trace.Trace{}, host.New(), warm)
	require.NoError(t, err)
	require.Zero(t, result)
}

func TestMinCapacityIsWithinHalfAPercent(t *testing.T) {
	const peak = 100_000
	tr := replayable(t, "allocate,0x1000,100000,0")
	for _, need := range []int{peak, peak + 1, 130_007, 2 * peak, 777 * peak} {
		found, err := tr.MinCapacity(func(capacity int) error {
			if capacity < need {
				return mr.ErrOutOfMemory
			}
			return nil
		})
		require.NoError(t, err)
		require.GreaterOrEqual(t, found, need)
		require.LessOrEqual(t, found-need, found/200)
	}

	_, err := tr.MinCapacity(func(int) error { return mr.ErrOutOfMemory })
	require.ErrorIs(t, err, mr.ErrOutOfMemory, "it gives up")
	for _, failing := range []int{peak, peak * 3 / 2} {
		_, err = tr.MinCapacity(func(capacity int) error {
			return map[int]error{peak: mr.ErrOutOfMemory, failing: mr.ErrDeviceLost}[capacity]
		})
		require.ErrorIs(t, err, mr.ErrDeviceLost)
	}
	_, err = tr.MinCapacity(nil)
	require.ErrorContains(t, err, "needs a function")
}

func TestGeneratedWorkloadsRepeatAndLeaveOnlyTheModel(t *testing.T) {
	t.Parallel()
	for streams, generate := range map[int]func(int) *trace.Trace{1: trace.GenerateTraining, 5: trace.GenerateServing} {
		tr := generate(30)
		require.Equal(t, tr, generate(30))
		s := tr.Summary()
		require.Equal(t, streams, s.Streams)
		require.Greater(t, s.DistinctSizes, 100)
		require.Less(t, s.PeakLive, int64(4<<30))
		require.Equal(t, generate(1).Summary().FinalLive, s.FinalLive)
		require.Zero(t, generate(-1).Summary().Frees)
	}
}

func ExampleReplay() {
	dev, _ := mr.OpenDriver(sim.New(sim.Config{}), 0)
	defer dev.Close()
	p, _ := pool.NewPaged(dev, pool.Options{})
	defer p.Close()

	t := trace.GenerateTraining(4)
	result, err := trace.Replay(context.Background(), t, p, trace.ReplayOptions{WarmPasses: 3})
	fmt.Println(result.WarmPasses, result.PeakReserved >= t.Summary().PeakLive, err)
	// Output: 3 true <nil>
}
