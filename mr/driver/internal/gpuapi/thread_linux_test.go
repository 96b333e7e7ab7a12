package gpuapi_test

import (
	"errors"
	"runtime"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/mr/driver"
)

// workload opens device 1 and uses most of the back end, stopping at the first failure. It undoes what it did, trying
// each step twice, and calls check after every call.
func workload(r rig, check func()) (err error) {
	var undo []func() error
	defer func() {
		r.fake.Run()
		for i := len(undo) - 1; i >= 0; i-- {
			if failure := undo[i](); failure != nil {
				err = errors.Join(err, failure, undo[i]())
			}
			check()
		}
	}()
	var (
		d          full
		s          driver.Stream
		e          driver.Event
		addr, span driver.Addr
		page       driver.Page
		pool       driver.Pool
		graph      driver.Graph
	)
	settle := func() (err error) {
		err = d.Record(e, s)
		for done := false; !done && err == nil; {
			done, err = d.Done(e)
		}
		return err
	}
	for _, step := range []struct{ do, undo func() error }{
		{
			func() error { dev, err := r.backend.Open(1); d, _ = dev.(full); return err },
			func() error { return d.Close() },
		},
		{func() (err error) { s, err = d.NewStream(0); return }, func() error { return d.DestroyStream(s) }},
		{func() (err error) { e, err = d.NewEvent(0); return }, func() error { return d.DestroyEvent(e) }},
		{
			func() (err error) { addr, err = d.Alloc(driver.DeviceMemory, 512, 0); return },
			func() error { return d.Free(driver.DeviceMemory, addr) },
		},
		{func() (err error) { pool, err = d.NewPool(0); return }, func() error { return d.DestroyPool(pool) }},
		{
			func() (err error) { page, err = d.NewPage(2*mib, false); return },
			func() error { return d.ReleasePage(page) },
		},
		{
			func() (err error) { span, err = d.Reserve(2*mib, 2*mib); return },
			func() error { return d.Unreserve(span, 2*mib) },
		},
		{func() error { return d.Map(span, 2*mib, page) }, func() error { return d.Unmap(span, 2*mib) }},
		{func() error { return d.Grant(span, 2*mib, 1, 0) }, settle},
		{do: func() error { return d.Write(addr, make([]byte, 512)) }},
		{do: func() error { return d.Copy(span, addr, 512, s) }},
		{do: settle},
		{do: func() error { return d.Wait(s, e) }},
		{do: func() error { return d.BeginCapture(s) }},
		{func() (err error) { graph, err = d.EndCapture(s); return }, func() error { return d.DestroyGraph(graph) }},
		{do: func() error { return d.Launch(graph, s) }},
		{do: func() error { return d.Read(make([]byte, 512), span) }},
	} {
		err = step.do()
		check()
		if err != nil {
			return err
		}
		if step.undo != nil {
			undo = append(undo, step.undo)
		}
	}
	return nil
}

func TestEveryCallLeavesTheThreadAsItFoundIt(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		lockThread(t)
		sweep := func() error {
			before := r.threadState()
			check := func() {
				require.Equal(t, before, r.threadState())
				require.Zero(t, r.fake.Used(0), "the work belongs on device 1")
			}
			r.ok(workload(r, check))
			r.fake.Fail(fakegpu.Fault{Call: pick(r.flavour, "cuMemCreate", "hipMemCreate")})
			require.ErrorIs(t, workload(r, check), driver.ErrOutOfMemory)
			return nil
		}
		r.ok(sweep())     // with no context
		r.ok(r.Do(sweep)) // with device 0's

		other := r.open(1)
		addr := must(other.Alloc(driver.DeviceMemory, mib, 0))(t)
		assert.Equal(t, mib, r.fake.Used(1))
		onAnotherThread(func() { assert.NoError(t, other.Free(driver.DeviceMemory, addr)) })
		assert.Zero(t, r.fake.Used(1))
	})
}

func TestAFailureOfAnyCallLosesNothing(t *testing.T) {
	eachFlavour(t, func(t *testing.T, flavour fakegpu.Flavour) {
		r := unopened(t, flavour, fakegpu.Config{})
		must(r.backend.Count())(t)
		reported := 0
		for nth := 1; ; nth++ {
			before := r.fake.Leaks()
			r.fake.Fail(fakegpu.Fault{Nth: nth, Code: 999})
			err := workload(r, func() {})
			if r.fake.Disarm() {
				require.NoError(t, err)
				break
			}
			if failure, ok := errors.AsType[*driver.Error](err); ok {
				reported++
				require.Equal(t, 999, failure.Code, "call %d: %v", nth, err)
			}
			require.Empty(t, r.fake.TakeViolations(), "call %d: %v", nth, err)
			require.Equal(t, before, r.fake.Leaks(), "call %d: %v", nth, err)
		}
		assert.Greater(t, reported, 30)
	})
}

func TestAFailureToSwitchOrRestoreTheThreadIsSurvived(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		lockThread(t)
		r, before := r.open(1), r.threadState()
		mode := pick(r.flavour, "cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode")
		for fault, reported := range map[fakegpu.Fault]bool{
			{Call: pick(r.flavour, "cuCtxPushCurrent_v2", "hipSetDevice")}:                            true,
			{Call: pick(r.flavour, "cuCtxPopCurrent_v2", "hipSetDevice"), Nth: pick(r.flavour, 1, 2)}: false,
			{Call: mode}:         true,
			{Call: mode, Nth: 2}: false,
		} {
			r.fake.Fail(fault)
			_, err := r.FreeMemory()
			assert.False(t, r.fake.Disarm())
			assert.Equal(t, reported, err != nil, "%+v: %v", fault, err)
			assert.Equal(t, before, r.threadState(), "%+v", fault)
		}
	})
}

func TestDoRestoresTheThreadWhateverItsFunctionDoes(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		lockThread(t)
		other, before := r.open(1), r.threadState()
		assert.PanicsWithValue(t, "boom", func() {
			_ = r.Do(func() error {
				assert.Equal(t, r.Info().Context, must(r.backend.(driver.Adopter).Current())(t))
				r.call("cuCtxSetCurrent", "hipSetDevice", pick(r.flavour, uintptr(other.Info().Context), 1))
				panic("boom")
			})
		})
		assert.Equal(t, before, r.threadState())
		assert.ErrorContains(t, r.Do(nil), "nil")
	})
}

func TestAStickyErrorIsLatched(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		same, other, e := r.open(0), r.open(1), r.event(0)
		// The fake fails only once, so it is the back end that remembers.
		r.fake.Fail(fakegpu.Fault{Code: 700})
		first := errOf(r.Done(e))
		require.ErrorIs(t, first, driver.ErrDeviceLost)
		assert.ErrorContains(t, first, "illegal address (700)")
		assert.Equal(t, first, errOf(same.Alloc(driver.DeviceMemory, 8, 0)))
		assert.Equal(t, first, same.Do(func() error { return nil }))
		assert.NoError(t, errOf(other.FreeMemory()))
	})
}

func TestCodesMeanWhatTheirVendorSays(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		r.fake.Fail(fakegpu.Fault{Code: 4})
		assert.NotErrorIs(t, errOf(r.FreeMemory()), driver.ErrNoDevice, "it is open")
		r.fake.Fail(fakegpu.Fault{Code: 911})
		assert.Equal(t, r.flavour == fakegpu.CUDA, errors.Is(errOf(r.FreeMemory()), driver.ErrDeviceLost))
	})
}

func TestCallsAreLegalDuringAnotherLibrarysGlobalCapture(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		lockThread(t)
		s := r.stream()
		r.ok(r.Do(func() error {
			const global = 0
			r.call("cuStreamBeginCapture_v2", "hipStreamBeginCapture", uintptr(s), global)
			assert.True(t, must(r.Capturing(s))(t))
			assert.NoError(t, workload(r, func() {}))
			onAnotherThread(func() { assert.NoError(t, workload(r, func() {})) })
			var graph uintptr
			r.call("cuStreamEndCapture", "hipStreamEndCapture", uintptr(s), uintptr(unsafe.Pointer(&graph)))
			r.call("cuGraphDestroy", "hipGraphDestroy", graph)
			return nil
		}))
	})
}

// deep calls f with the stack nearly full, so that it grows and moves during the driver call.
func deep(depth int, f func()) byte {
	var frame [40]byte
	if depth == 0 {
		f()
		return 0
	}
	frame[depth%len(frame)] = deep(depth-1, f)
	return frame[0]
}

func TestGoroutinesThatMoveAndGrowGetTheirOwnAnswers(t *testing.T) {
	eachRig(t, func(t *testing.T, r rig) {
		devices := []rig{r, r.open(1)}
		streams := []driver.Stream{devices[0].stream(), devices[1].stream()}
		var all sync.WaitGroup
		for i := range 200 {
			all.Go(func() {
				deep(i, func() {
					d := devices[i%2]
					addr, err := d.Alloc(driver.DeviceMemory, 256+i, 0)
					assert.NoError(t, err)
					runtime.Gosched()
					var got [1]byte
					assert.NoError(t, errors.Join(d.Write(addr, []byte{byte(i)}), d.Read(got[:], addr)))
					assert.Equal(t, byte(i), got[0])
					assert.NoError(t, d.CheckStream(streams[i%2]))
					assert.NoError(t, d.Free(driver.DeviceMemory, addr))
				})
			})
		}
		all.Wait()
	})
}
