package lifetime

// A capture may fork into several streams, and the graphs of one pool reuse what any of those has freed.

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

// The programs are correct, so the rig's race detector must stay silent.
func TestCapturesOfSeveralStreamsShareAPoolWithoutARace(t *testing.T) {
	stacks := []func(deviceResource) deviceResource{
		func(private deviceResource) deviceResource { return private },
		func(private deviceResource) deviceResource { return asTenant(private, 32*mib, mib) },
		func(private deviceResource) deviceResource { return mrtest.Watch(private) },
	}
	for seed := range 90 {
		t.Run(strconv.Itoa(seed), func(t *testing.T) {
			r, random := newRig(t, sim.Config{}), rand.New(rand.NewPCG(uint64(seed), 1))
			stack, streams := stacks[seed%len(stacks)](r.private(r.pool())), []*mr.Stream{r.s, r.other, r.stream()}
			var graphs []*mr.Graph
			launchAny := func() { must.Do(graphs[random.IntN(len(graphs))].Launch(streams[random.IntN(3)])) }
			for range 3 {
				random.Shuffle(3, func(i, j int) { streams[i], streams[j] = streams[j], streams[i] })
				origin := streams[0]
				scope := adapt.NewScope(stack, []*mr.Stream{nil, origin, streams[1]}[random.IntN(3)])
				endScope := func() { must.Get(scope.End()) }
				t.Cleanup(endScope)
				graphs = append(graphs, closing(t, must.Get(origin.Capture(func() error {
					must.Do(errors.Join(streams[1].WaitStream(origin), streams[2].WaitStream(origin)))
					if r.useAtRandom(scope, streams, random); random.IntN(2) == 0 {
						endScope()
					}
					return errors.Join(origin.WaitStream(streams[1]), origin.WaitStream(streams[2]))
				}))))
				if launchAny(); random.IntN(2) == 0 {
					endScope()
				}
			}
			for range 4 {
				launchAny()
			}
			require.NoError(t, errors.Join(r.dev.Synchronize(t.Context()), r.gpu.TakeErr()))
		})
	}
}

// useAtRandom makes, writes and frees buffers on the streams, and orders each write after the buffer's last.
func (r rig) useAtRandom(from deviceResource, streams []*mr.Stream, random *rand.Rand) {
	var live []deviceBuffer
	lastWriter := map[deviceBuffer]*mr.Stream{}
	for range 14 {
		s := streams[random.IntN(len(streams))]
		if len(live) == 0 || random.IntN(7) < 2 {
			b := must.Get(mr.Make[byte](from, kib<<random.IntN(2), s))
			must.Do(b.Fill(1, s))
			live, lastWriter[b] = append(live, b), s
			continue
		}
		i := random.IntN(len(live))
		switch b := live[i]; random.IntN(5) {
		case 0:
			must.Do(errors.Join(s.WaitStream(lastWriter[b]), b.Fill(2, s)))
			lastWriter[b] = s
		case 1: // as a kernel would
			must.Do(errors.Join(s.WaitStream(lastWriter[b]), b.UseOn(s), r.view(b.Ptr(), kib).Fill(3, s)))
			lastWriter[b] = s
		case 2:
			must.Do(s.WaitStream(streams[random.IntN(len(streams))]))
		case 3:
			must.Do(b.Free())
			live = slices.Delete(live, i, i+1)
		case 4:
			must.Do(b.FreeOn(s))
			live = slices.Delete(live, i, i+1)
		}
	}
}
