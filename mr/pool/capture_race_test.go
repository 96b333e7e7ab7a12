package pool_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/pool"
)

type pagingCapturer interface {
	driver.Device
	driver.Pager
	driver.Capturer
}

// A pausingDriver lets a test act while a pool is taking a new page.
type pausingDriver struct {
	driver.Driver
	atNewPage func()
}

type pausingDevice struct {
	pagingCapturer
	*pausingDriver
}

func (p *pausingDriver) Open(ordinal int) (driver.Device, error) {
	d, err := p.Driver.Open(ordinal)
	return pausingDevice{d.(pagingCapturer), p}, err
}

func (d pausingDevice) NewPage(size int, shareable bool) (driver.Page, error) {
	d.atNewPage()
	return d.pagingCapturer.NewPage(size, shareable)
}

func TestCaptureThatBeginsOnAnotherStreamMeanwhileIsNotTheRequestsFault(t *testing.T) {
	gpu := sim.New(sim.Config{})
	backend := &pausingDriver{gpu, func() {}}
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
	backend.atNewPage = func() {
		backend.atNewPage = func() {}
		go func() {
			graph, _ := a.Capture(func() error { close(began); <-end; return nil })
			ended <- graph.Close()
		}()
		<-began
	}
	_, err = p.Allocate(mr.Layout{Size: 6 * mib}, b)
	close(end)
	require.NoError(t, <-ended)
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
}
