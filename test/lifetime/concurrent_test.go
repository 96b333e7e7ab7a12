package lifetime

import (
	"cmp"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// writeAndRead makes buffers that an owner may end at any moment, and requires the right bytes or ErrClosed.
func writeAndRead(t *testing.T, r mr.MemoryResource[device.Ptr], value byte, rounds int, s *mr.Stream) {
	for range rounds {
		b, err := mr.Make[byte](r, 256, s)
		if err == nil {
			err = b.Fill(value, s)
		}
		got := value
		if err == nil {
			got, err = b.At(t.Context(), 0, s)
		}
		if err == nil {
			assert.Equal(t, value, got)
		} else {
			assert.ErrorIs(t, err, mr.ErrClosed)
		}
	}
}

func TestResetsOnAnotherGoroutineNeverGiveWrongBytes(t *testing.T) {
	r := newRig(t, sim.Config{})
	arena, budget := r.arena(r.pool()), must.Get(adapt.NewBudget(mib, adapt.BudgetOptions{}))
	counter := adapt.Count(adapt.Charge(arena, budget))
	var users sync.WaitGroup
	for i := range 4 {
		s := mrtest.Stream(t, r.dev)
		users.Go(func() { writeAndRead(t, counter, byte(i+1), 200, s) })
	}
	done := make(chan struct{})
	go func() {
		users.Wait()
		close(done)
	}()
	for !isClosed(done) {
		assert.NoError(t, arena.Reset(r.s))
	}
	require.NoError(t, arena.Reset(r.s))
	assert.Zero(t, budget.Stats().Used)
	assert.Zero(t, counter.Stats().Live.Current)
}

func TestAScopeThatEndsUnderItsUsersLeavesNothing(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	for range 100 {
		scope, budget := adapt.NewScope(p, r.s), must.Get(adapt.NewBudget(mib, adapt.BudgetOptions{}))
		var users sync.WaitGroup
		for i, s := range []*mr.Stream{r.s, r.other} {
			users.Go(func() { writeAndRead(t, adapt.Charge(scope, budget), byte(i+1), 5, s) })
		}
		writeAndRead(t, scope, 3, 1, r.s)
		_, err := scope.End()
		users.Wait()
		require.NoError(t, errors.Join(err, budget.Close()))
		require.Zero(t, p.Stats().Live.Current)
	}
}

// repeatWhile calls background over and over, until each of the users has returned.
func repeatWhile(background func(), users ...func()) {
	var running atomic.Int64
	running.Store(int64(len(users)))
	for _, user := range users {
		go func() {
			defer running.Add(-1)
			user()
		}()
	}
	for running.Load() > 0 {
		background()
		runtime.Gosched()
	}
}

// moveAndRead writes a buffer on a side stream, moves it and frees it. It requires the right bytes or an error.
func moveAndRead(t *testing.T, r deviceResource, value byte, s, side *mr.Stream) {
	b, err := mr.Make[byte](r, kib, s)
	if err == nil {
		err = cmp.Or(side.WaitStream(s), b.Fill(value, side), b.Resize(t.Context(), 2*kib, s))
	}
	got := value
	if err == nil {
		got, err = b.At(t.Context(), 0, nil)
	}
	if err == nil {
		assert.Equal(t, value, got)
	} else if !errors.Is(err, mr.ErrOutOfMemory) {
		assert.ErrorIs(t, err, mr.ErrClosed)
	}
	assert.NoError(t, b.Free())
}

func TestEndingsOnAnotherGoroutineNeverGiveAMovingBufferWrongBytes(t *testing.T) {
	for name, layer := range map[string]func(*testing.T, deviceResource) deviceResource{
		"alone": func(_ *testing.T, r deviceResource) deviceResource { return r },
		"under a limit": func(_ *testing.T, r deviceResource) deviceResource {
			return adapt.Count(adapt.Limit(adapt.MultiStream(r), 8*mib))
		},
		"under a tenant": func(_ *testing.T, r deviceResource) deviceResource { return asTenant(r, 8*mib, mib) },
		"under a pool": func(t *testing.T, r deviceResource) deviceResource {
			return closing(t, must.Get(pool.New(r, pool.Options{ChunkSize: 8 * kib})))
		},
	} {
		for _, kind := range ownerKinds {
			t.Run(kind+" "+name, func(t *testing.T) {
				r := newRig(t, sim.Config{})
				p := r.pool()
				below := r.owner(kind, p)
				owners := []owner{below}
				var top atomic.Pointer[deviceResource]
				top.Store(new(layer(t, below.resource)))
				var rounds atomic.Int64
				user := func(value byte) func() {
					s, side := r.stream(), r.stream()
					return func() {
						for range 40 {
							moveAndRead(t, *top.Load(), value, s, side)
							rounds.Add(1)
						}
					}
				}
				repeatWhile(func() {
					if rounds.Swap(0) == 0 { // Otherwise few buffers would last until they are read.
						return
					}
					old := below
					if kind == "scope" { // It serves nothing after its end.
						below = r.owner(kind, p)
						owners = append(owners, below)
						top.Store(new(layer(t, below.resource)))
					}
					if err := old.end(); err != nil { // Restore gives up if a buffer is made meanwhile.
						assert.ErrorContains(t, err, "a layer above the private pool still holds")
					}
				}, user(1), user(2), user(3))

				for _, each := range owners { // A block that was allocated during an ending may need the next.
					require.NoError(t, each.end())
				}
				stats, _ := mr.StatsOf(*top.Load())
				require.Zero(t, stats.Live.Current)
			})
		}
	}
}

func TestLaunchesOnOtherGoroutinesNeverGiveAnOutputWrongBytes(t *testing.T) {
	r := newRig(t, sim.Config{})
	private := r.private(r.pool())
	overwriter := r.capture(func() error { return useScratch(private, 64*kib, r.s) })
	user := func(value byte) func() {
		s, other := r.stream(), r.stream()
		check := func(out deviceBuffer, want byte) {
			if got, err := out.At(t.Context(), 0, nil); err == nil {
				assert.Equal(t, want, got)
			} else {
				assert.ErrorIs(t, err, mr.ErrOverwritten)
			}
		}
		return func() {
			for range 30 {
				var out deviceBuffer
				g := must.Get(s.Capture(func() error {
					out = must.Get(mr.Make[byte](private, kib, s))
					return errors.Join(out.Fill(value, s), useScratch(private, kib, s))
				}))
				assert.NoError(t, out.Fill(value+100, other))
				check(out, value+100)
				assert.NoError(t, g.Launch(other))
				check(out, value)
				assert.NoError(t, errors.Join(out.Free(), g.Close()))
			}
		}
	}
	repeatWhile(func() {
		assert.NoError(t, errors.Join(overwriter.Launch(r.s), overwriter.Launch(r.other), r.s.Synchronize(t.Context())))
	}, user(2), user(3), user(4))
}

// A lost wake-up shows as a deadlock of the bubble.
func TestReservationsThatWaitForPendingFreesAreAllServed(t *testing.T) {
	withRig(t, func(t *testing.T, r rig) {
		p, all := r.pool(), newBudget(t, 16*kib, adapt.BudgetOptions{})
		var requests sync.WaitGroup
		for _, floor := range []int{0, 4 * kib} {
			tenant := newBudget(t, 12*kib, adapt.BudgetOptions{Parent: all, Floor: floor})
			for range 3 {
				s, side := r.stream(), r.stream()
				requests.Go(func() {
					for range 20 {
						reservation := must.Get(tenant.Reserve(t.Context(), 4*kib))
						for range 2 {
							b := must.Get(mr.Make[byte](adapt.Charge(p, reservation), 4*kib, s))
							r.gpu.Hold(side.Handle())
							assert.NoError(t, errors.Join(side.WaitStream(s), b.Fill(1, side), b.Free()))
						}
						assert.NoError(t, reservation.Close())
					}
				})
			}
		}
		for range 2 * 3 * 20 * 2 { // each turn ends at least one of the holds
			synctest.Wait()
			r.gpu.ReleaseAll()
		}
		requests.Wait()

		must.Do(r.dev.Synchronize(t.Context()))
		require.Zero(t, all.Stats().Live)
		require.Zero(t, all.Stats().Pending)
	})
}
