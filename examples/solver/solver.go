package main

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

const (
	cells     = 1 << 14
	haloCells = 1 << 12 // the field moves this far in a step
	runAhead  = 4       // steps that the CPU may be ahead of the GPU, which bounds the halos in flight
)

// A field is a view with no Buffer behind it: a Buffer is a Go allocation, and this loop makes none.
type field = mr.View[float32, device.Ptr]

type solver struct {
	dev               *mr.Device
	pool              *pool.Pool[device.Ptr]
	compute, transfer *mr.Stream
	u                 field
	boundary          *mr.Buffer[float32, pinned.Ptr] // the latest halo
	sent              [runAhead]mr.Fence
	steps             int
}

// newSolver puts the pulse in the first cells. Close the result even after an error.
func newSolver(dev *mr.Device) (s *solver, err error) {
	s = &solver{dev: dev}
	if s.pool, err = pool.New(device.New(dev), pool.Options{InitialSize: 4 << 20}); err != nil {
		return s, err
	}
	if s.compute, err = dev.NewStream(); err != nil {
		return s, err
	}
	if s.transfer, err = dev.NewStream(); err != nil {
		return s, err
	}
	if s.boundary, err = mr.Make[float32](pinned.New(dev), haloCells, s.transfer); err != nil {
		return s, err
	}
	if s.u, err = s.allocate(cells); err != nil {
		return s, err
	}
	pulse, _ := split(s.u, haloCells)
	return s, errors.Join(s.u.Fill(0, s.compute), pulse.Fill(1, s.compute))
}

func (s *solver) allocate(n int) (field, error) {
	p, err := s.pool.Allocate(mr.Layout{Size: 4 * n}, s.compute)
	if err != nil {
		return field{}, err
	}
	return mr.ViewOf[float32](s.dev, p, n)
}

func (s *solver) free(f field, on *mr.Stream) error {
	return s.pool.Deallocate(f.Ptr(), mr.Layout{Size: f.Size()}, on)
}

func split(f field, at int) (head, tail field) {
	head, _ = f.Slice(0, at) // the bounds are constants that fit
	tail, _ = f.Slice(at, f.Len())
	return head, tail
}

func (s *solver) step(ctx context.Context) (err error) {
	slot := &s.sent[s.steps%runAhead]
	if err := slot.Wait(ctx); err != nil {
		return err
	}
	next, err := s.allocate(cells)
	if err != nil {
		return err
	}
	old := s.u
	s.u = next
	// Copies stand in for a kernel, which would be launched on s.compute.Handle() inside s.dev.Do.
	staying, leaving := split(old, cells-haloCells)
	entering, moved := split(next, haloCells)
	err = errors.Join(mr.Copy(moved, staying, s.compute), mr.Copy(entering, leaving, s.compute), s.free(old, s.compute))
	if err == nil {
		err = s.send(entering)
	}
	if err == nil {
		*slot, err = s.transfer.Fence()
	}
	s.steps++
	return err
}

// send makes a halo on one stream and frees it on the other, which uses it last. Computing never waits for that.
func (s *solver) send(edge field) error {
	halo, err := s.allocate(haloCells)
	if err != nil {
		return err
	}
	if err := errors.Join(mr.Copy(halo, edge, s.compute), s.transfer.WaitStream(s.compute)); err != nil {
		return errors.Join(err, s.free(halo, s.compute))
	}
	return errors.Join(mr.Copy(s.boundary, halo, s.transfer), s.free(halo, s.transfer))
}

func (s *solver) findPulse(ctx context.Context) (int, error) {
	u := make([]float32, cells)
	err := s.u.Download(ctx, u, s.compute)
	return slices.Index(u, 1), err
}

func (s *solver) Close() error {
	if s.pool == nil {
		return nil
	}
	return errors.Join(s.free(s.u, s.compute), s.boundary.Free(), s.pool.Close(), s.compute.Close(), s.transfer.Close())
}
