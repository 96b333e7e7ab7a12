package pool_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestCaptureThatBeginsOnAnotherStreamMeanwhileIsNotTheRequestsFault(t *testing.T) {
	gpu := sim.New(sim.Config{})
	backend := &hookedDriver{Driver: gpu}
	dev, err := mr.OpenDriver(backend, 0)
	require.NoError(t, err)
	defer dev.Close()
	a, _ := dev.NewStream()
	b, _ := dev.NewStream()
	p, err := pool.NewPaged(dev, pool.Options{MaxSize: 10 * mib})
	require.NoError(t, err)
	defer p.Close()
	take := func(s *mr.Stream) func() error {
		buf, err := mr.Make[byte](p, 2*mib, s)
		require.NoError(t, err)
		return buf.Free
	}
	freeOld, freeWall, freeYoung := take(a), take(a), take(a)
	defer freeWall()
	defer gpu.Hold(a.Handle())()
	require.NoError(t, freeOld())
	defer take(b)()
	require.NoError(t, freeYoung())

	// The pool chooses the stream's two holes to take pages from, and then the capture begins.
	began, end, ended := make(chan struct{}), make(chan struct{}), make(chan error)
	backend.once(sim.CallNewPage, func() {
		go func() {
			graph, _ := a.Capture(func() error { close(began); <-end; return nil })
			ended <- graph.Close()
		}()
		<-began
	})
	block, err := p.Allocate(mr.Layout{Size: 6 * mib}, b)
	close(end)
	require.NoError(t, <-ended)
	require.NoError(t, err)
	require.NoError(t, mr.Free(p, block, b))
}
