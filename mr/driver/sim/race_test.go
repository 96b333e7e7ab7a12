package sim_test

import (
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// finish lets s run to its end without the host observing that.
func (r *rig) finish(s driver.Stream) {
	done := make(chan struct{})
	r.ok(r.gpu.Launch(s, sim.Kernel{Run: func(_, _ [][]byte) { close(done) }}))
	<-done
}

func TestRaceIsReportedWithBothSitesThoughTheWorkHasRun(t *testing.T) {
	r := racing(t)
	x := r.alloc(100)
	first := r.here(r.Fill(x, 1, 50, r.a))
	r.finish(r.a)
	r.ok(r.Fill(x+50, 2, 50, r.b), r.gpu.Err())
	second := r.here(r.Fill(x+49, 2, 1, r.b))
	r.reported("race on 1 bytes", first, second)
}

func TestFreeNeedsTheHostToHaveWaited(t *testing.T) {
	r := racing(t)
	x := r.alloc(1)
	used := r.here(r.Fill(x, 1, 1, r.a))
	r.finish(r.a)
	r.misused(r.Free(driver.DeviceMemory, x), used)
	r.sync(r.a)
	freed := r.here(r.Free(driver.DeviceMemory, x))
	r.misused(r.Fill(x, 1, 1, r.a), "freed at "+freed)
}

func TestAliasesRaceWithEachOther(t *testing.T) {
	r := racing(t)
	base, pages := r.mapped(1)
	r.ok(r.Map(base+page, page, pages[0]), r.Grant(base+page, page, 0))
	r.ok(r.Fill(base+7, 1, 1, r.a), r.Fill(base+page+7, 1, 1, r.b))
	r.reported("race")
	r.misused(r.Unmap(base, page), "has not waited")
}

func TestAsyncAllocationAndFreeAreWorkOnTheirStreams(t *testing.T) {
	r := racing(t)
	x := must(r.AllocAsync(must(r.DefaultPool()), 1, r.a))
	r.ok(r.Fill(x, 1, 1, r.b))
	r.reported("not ordered after the allocation")
	r.misused(r.FreeAsync(x, r.a), "not ordered after the write")
	r.order(r.b, r.a)
	r.ok(r.FreeAsync(x, r.a))
}

func TestReplayedWorkRaces(t *testing.T) {
	r := racing(t)
	r.ok(r.BeginCapture(r.a), r.Fill(r.alloc(1), 1, 1, r.a))
	g := must(r.EndCapture(r.a))
	r.ok(r.Launch(g, r.a), r.Launch(g, r.a), r.gpu.Err(), r.Launch(g, r.b))
	r.reported("race")
}

func TestBranchesOfACaptureRace(t *testing.T) {
	r := racing(t)
	x := r.alloc(2)
	r.ok(r.BeginCapture(r.a), r.Fill(x, 1, 2, r.a))
	r.order(r.a, r.b)
	first := r.here(r.Fill(x, 2, 1, r.b))
	r.ok(r.Fill(x+1, 3, 1, r.a), r.gpu.Err())
	second := r.here(r.Fill(x, 3, 1, r.a))
	r.reported("race", first, second)
}

// The model keeps, for every stream, event and the host, the whole set of work that comes before it.
func TestDetectorAgreesWithAPlainModel(t *testing.T) {
	type access struct {
		lo, hi int
		writes bool
	}
	verdicts := map[bool]int{}
	for seed := range uint64(400) {
		random, r := rand.New(rand.NewPCG(seed, 0)), racing(t)
		x, streams := r.alloc(16), []driver.Stream{r.a, r.b, 0, must(r.NewStream(0))}
		r.ok(r.Write(x, make([]byte, 16)))
		var (
			all         []access
			host        uint64
			before      [4]uint64
			events      []driver.Event
			beforeEvent []uint64
		)
		for racy := false; !racy && len(all) < 64; {
			s := random.IntN(len(streams))
			before[s] |= host
			switch op := random.IntN(10); {
			case op < 3 || len(events) == 0:
				events, beforeEvent = append(events, r.mark(streams[s])), append(beforeEvent, before[s])
			case op < 7:
				e := max(0, len(events)-1-random.IntN(3))
				if op == 3 {
					<-r.Notify(events[e])
					host |= beforeEvent[e]
				} else {
					r.ok(r.Wait(streams[s], events[e]))
					before[s] |= beforeEvent[e]
				}
			default:
				lo := random.IntN(16)
				now, ordered := access{lo, min(16, lo+1+random.IntN(4)), random.IntN(3) == 0}, &before[s]
				ranges := []sim.Range{{x + driver.Addr(lo), now.hi - lo}}
				switch {
				case op == 7 && !now.writes:
					ordered = &host
					r.read(ranges[0].Addr, ranges[0].Size)
				case now.writes:
					r.ok(r.gpu.Launch(streams[s], sim.Kernel{Writes: ranges}))
				default:
					r.ok(r.gpu.Launch(streams[s], sim.Kernel{Reads: ranges}))
				}
				for i, old := range all {
					conflict := old.lo < now.hi && now.lo < old.hi && (old.writes || now.writes)
					racy = racy || conflict && *ordered>>i&1 == 0
				}
				*ordered |= 1 << len(all)
				all = append(all, now)
				require.Equal(t, racy, r.gpu.TakeErr() != nil, "seed %d, access %d", seed, len(all))
				verdicts[racy]++
			}
		}
	}
	require.Greater(t, min(verdicts[true], verdicts[false]), 300)
}

func TestDetectorStaysFlatAsStreamsComeAndGo(t *testing.T) {
	const size, rounds = 64 << 10, 4000
	r := racing(t)
	w, x, shared := r.gpu.NewWatcher(sim.WatchOptions{}), r.alloc(size), r.alloc(1)
	previous := r.a
	churn := func() {
		for i := range rounds {
			s, at := must(r.NewStream(0)), x+driver.Addr(i*256%size)
			order := sim.Order{Device: r.fullDevice, Stream: s}
			r.order(previous, s)
			r.ok(r.DestroyStream(previous),
				errOf(w.Allocate(256, order, func() (driver.Addr, error) { return at, nil })),
				r.Copy(at, shared, 1, s), w.Resize(at, 256, 0, order, func() error { return nil }))
			if previous = s; i%16 == 15 {
				r.sync(s)
			}
		}
	}
	churn()
	before := liveHeap()
	churn()
	require.Less(t, liveHeap()-before, rounds*16, "a stream alone takes over 100 bytes")
	runtime.KeepAlive(r)
}

func TestAPollThatSeesTheWorkDoneCountsAsAWait(t *testing.T) {
	r := racing(t)
	x := r.alloc(1)
	r.ok(r.Fill(x, 1, 1, r.a))
	for e := r.mark(r.a); !must(r.Done(e)); {
		runtime.Gosched()
	}
	r.ok(r.Fill(x, 2, 1, r.b), r.gpu.Err())
}

func TestLiveBlocksStayWatchedWhileTheirPagesAreReplaced(t *testing.T) {
	r := racing(t)
	base, pages := r.mapped(1)
	w := r.gpu.NewWatcher(sim.WatchOptions{})
	must(w.Allocate(100, sim.Order{}, func() (driver.Addr, error) { return base, nil }))
	r.ok(r.Unmap(base, page), r.Map(base, page, pages[0]), r.Grant(base, page, 0), r.Fill(base, 0, 101, r.a))
	r.reported("out of bounds")
	r.sync(r.a)
	r.ok(r.Unmap(base, page), w.Resize(base, 100, 0, sim.Order{}, func() error { return nil }))
	r.ok(r.Map(base, page, pages[0]), r.Grant(base, page, 0), r.Fill(base, 0, 100, r.a))
	r.reported("use after free")
}
