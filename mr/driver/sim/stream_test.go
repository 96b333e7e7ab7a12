package sim_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func TestHeldWorkWaitsWithNoGoroutine(t *testing.T) {
	r := newRig(t, sim.Config{})
	goroutines := runtime.NumGoroutine()
	x := r.alloc(8)
	release := r.gpu.Hold(r.a)
	r.ok(r.Write(x, make([]byte, 8)), r.Fill(x, 1, 8, r.a))
	r.order(r.a, r.b)
	r.ok(r.Fill(x, 2, 4, r.b))
	e := r.mark(r.b)
	require.False(t, must(r.Done(e)))
	require.LessOrEqual(t, runtime.NumGoroutine(), goroutines)
	r.holds(x, 8, 0)

	release()
	release()
	<-r.Notify(e)
	require.True(t, must(r.Done(e)))
	require.Equal(t, []byte{2, 2, 2, 2, 1, 1, 1, 1}, r.read(x, 8))
}

func TestDestroyedStreamRunsOnWhileItsHandleIsReused(t *testing.T) {
	r := racing(t)
	x := r.alloc(1)
	release := r.gpu.Hold(r.a)
	r.ok(r.Fill(x, 1, 1, r.a))
	e := r.mark(r.a)
	r.ok(r.DestroyStream(r.a))
	r.misused(r.Fill(x, 1, 1, r.a), "is destroyed")
	r.gpu.Hold(r.a)()
	r.reported("is destroyed")

	require.Equal(t, r.a, must(r.NewStream(0)))
	r.sync(r.a)
	require.False(t, must(r.Done(e)))
	release()
	<-r.Notify(e)
	r.holds(x, 1, 1)
}

func TestQueuedWaitKeepsTheRecordThatItSaw(t *testing.T) {
	r := racing(t)
	e := must(r.NewEvent(0))
	require.True(t, must(r.Done(e)))
	<-r.Notify(e)
	r.gpu.Hold(0)
	r.ok(r.Wait(r.a, e), r.Record(e, 0), r.Wait(r.b, e), r.Record(e, r.a))
	require.True(t, must(r.Done(e)))
	require.False(t, must(r.Done(r.mark(r.b))))
}

func TestElapsedNeedsTwoCompletedTimedEvents(t *testing.T) {
	r := racing(t)
	start, end := must(r.NewEvent(driver.Timed)), must(r.NewEvent(driver.Timed))
	r.ok(r.Record(start, r.a))
	release := r.gpu.Hold(r.a)
	r.ok(r.Record(end, r.a))
	require.Error(t, errOf(r.Elapsed(start, end)))
	require.Error(t, errOf(r.Elapsed(start, r.mark(r.b))))
	release()
	elapsed := must(r.Elapsed(start, end))
	require.GreaterOrEqual(t, elapsed.Nanoseconds(), int64(0))
	require.Equal(t, -elapsed, must(r.Elapsed(end, start)))
}

func TestHandlesAreChecked(t *testing.T) {
	r := racing(t)
	other := r.sibling(1)
	r.misused(r.Record(other.mark(other.a), r.a), "of device 1, not 0")
	r.misused(r.DestroyStream(0), "default stream")
	r.misused(errOf(r.NewEvent(driver.Timed|driver.Interprocess)), "flags")
	r.ok(r.CheckStream(0), r.CheckStream(r.a))
	require.ErrorIs(t, r.CheckStream(2), driver.ErrUnsupported)
	require.ErrorIs(t, r.CheckStream(other.a), driver.ErrWrongDevice)
}

func TestKernelSeesAndChangesBytes(t *testing.T) {
	r := racing(t)
	x, y := r.alloc(2), must(r.Alloc(driver.PinnedMemory, 2, 0))
	r.ok(r.Write(x, []byte{1, 2}), r.Write(y, []byte{10, 20}), r.gpu.Launch(r.a, sim.Kernel{
		Reads: []sim.Range{{x, 2}}, Writes: []sim.Range{sim.RangeOf(y, 2)},
		Run: func(reads, writes [][]byte) { writes[0][1] += reads[0][1] },
	}))
	r.sync(r.a)
	require.Equal(t, []byte{10, 22}, r.read(y, 2))
	r.misused(r.gpu.Launch(7, sim.Kernel{}), "is destroyed")
}

func TestStreamOutlivesAKernelThatDies(t *testing.T) {
	r := racing(t)
	site := r.here(r.gpu.Launch(r.a, sim.Kernel{Run: func(_, _ [][]byte) { panic("oops") }}))
	r.ok(r.gpu.Launch(r.a, sim.Kernel{Run: func(_, _ [][]byte) { runtime.Goexit() }}))
	r.sync(r.a)
	r.reported("panicked: oops", site)
}

func TestCaptureSpreadsAndReplays(t *testing.T) {
	r := racing(t)
	x := r.alloc(2)
	increment := sim.Kernel{Writes: []sim.Range{{x, 1}}, Run: func(_, w [][]byte) { w[0][0]++ }}
	r.ok(r.Write(x, []byte{0, 0}), r.BeginCapture(r.a), r.gpu.Launch(r.a, increment))
	r.order(r.a, r.b)
	require.True(t, must(r.Capturing(r.b)))
	r.ok(r.Copy(x+1, x, 1, r.b), r.Free(driver.DeviceMemory, r.alloc(1)))
	r.order(r.b, r.a)
	inner := must(r.EndCapture(r.a))
	require.False(t, must(r.Capturing(r.b)))
	r.holds(x, 2, 0)

	r.ok(r.BeginCapture(r.a), r.Launch(inner, r.a), r.Launch(inner, r.a))
	outer := must(r.EndCapture(r.a))
	release := r.gpu.Hold(r.b)
	r.ok(r.Launch(inner, r.b), r.Launch(outer, r.b), r.DestroyGraph(outer))
	release()
	r.sync(r.b)
	r.holds(x, 2, 3)
	r.misused(r.Launch(outer, r.b), "is destroyed")
}

func TestReplayChecksItsAddresses(t *testing.T) {
	r := racing(t)
	x := r.alloc(1)
	r.ok(r.BeginCapture(r.a))
	site := r.here(r.Fill(x, 1, 1, r.a))
	g := must(r.EndCapture(r.a))
	r.ok(r.Free(driver.DeviceMemory, x))
	r.misused(r.Launch(g, r.a), "not allocated")
	require.Equal(t, x, r.alloc(1))
	r.misused(r.Launch(g, r.a), site+" has been freed or moved")
}

func TestReplayUsesThePagesThatAreMappedThen(t *testing.T) {
	r := racing(t)
	base, pages := r.mapped(2)
	r.ok(r.BeginCapture(r.a), r.Fill(base+page-1, 7, 2, r.a))
	g := must(r.EndCapture(r.a))
	r.ok(r.Unmap(base, page), r.Unmap(base+page, page), r.ReleasePage(pages[0]), r.ReleasePage(pages[1]))
	r.misused(r.Launch(g, r.a), "not allocated")
	r.ok(r.Map(base, 2*page, must(r.NewPage(2*page, false))))
	r.misused(r.Launch(g, r.a), "not granted")
	r.ok(r.Grant(base, 2*page, 0), r.Launch(g, r.a))
	r.sync(r.a)
	r.holds(base+page-1, 2, 7)
}

func TestThousandsOfReservationsFit(t *testing.T) {
	r := racing(t)
	for range 4000 {
		must(r.Reserve(1<<30, 0))
	}
	require.Equal(t, 4000, r.gpu.Live().Reservations)
}

func TestForbiddenCallsInvalidateACapture(t *testing.T) {
	for text, forbidden := range map[string]func(r *rig) error{
		"recorded in a capture": func(r *rig) error { return errOf(r.Done(r.mark(r.a))) },
		"recorded outside":      func(r *rig) error { return r.Wait(r.a, r.mark(r.b)) },
		"is capturing":          func(r *rig) error { return errOf(r.AllocAsync(must(r.DefaultPool()), 1, r.a)) },
		"in another capture": func(r *rig) error {
			r.ok(r.BeginCapture(r.b))
			return r.Wait(r.b, r.mark(r.a))
		},
	} {
		r := racing(t)
		r.ok(r.BeginCapture(r.a))
		r.misused(forbidden(r), text)
		require.ErrorIs(t, r.Fill(r.alloc(1), 0, 1, r.a), driver.ErrCapturing)
		require.True(t, must(r.Capturing(r.a)))
		require.ErrorContains(t, errOf(r.EndCapture(r.a)), "spoilt")
		require.False(t, must(r.Capturing(r.a)))
	}
}

func TestCaptureEndsEvenWhenThatFails(t *testing.T) {
	r := racing(t)
	require.ErrorIs(t, r.BeginCapture(0), driver.ErrUnsupported)
	r.ok(r.BeginCapture(r.a))
	r.misused(r.BeginCapture(r.a), "already")
	r.gpu.Inject(sim.Fault{Call: sim.CallEndCapture})
	require.ErrorContains(t, errOf(r.EndCapture(r.a)), "injected")

	r.ok(r.BeginCapture(r.a))
	e := r.mark(r.a)
	r.ok(r.Wait(r.b, e), r.Fill(r.alloc(1), 0, 1, r.b))
	r.misused(errOf(r.EndCapture(r.b)), "began no capture")
	require.ErrorContains(t, errOf(r.EndCapture(r.a)), "has not waited for")
	r.misused(r.Wait(r.b, e), "has ended")

	r.ok(r.BeginCapture(r.a))
	r.order(r.a, r.b)
	r.ok(r.DestroyStream(r.a))
	require.False(t, must(r.Capturing(r.b)))
}

func TestRecordOnAnIdleStreamAllocatesNothing(t *testing.T) {
	r := newRig(t, sim.Config{})
	e := r.mark(r.a)
	require.Zero(t, testing.AllocsPerRun(100, func() {
		if r.Record(e, r.a) != nil || !must(r.Done(e)) {
			t.Error("the stream is idle")
		}
	}))
}

func BenchmarkRecordDone(b *testing.B) {
	r := newRig(b, sim.Config{})
	e := r.mark(r.a)
	for b.Loop() {
		if r.Record(e, r.a) != nil || !must(r.Done(e)) {
			b.Fatal("the stream is idle")
		}
	}
}
