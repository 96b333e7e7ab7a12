package device

// How a freed block gets back to the driver's pool, and from there to the device.

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

func (a *Async) free(base driver.Addr, s *mr.Stream) error {
	if s == nil {
		return a.pool.FreeAsync(base, a.pool.idle)
	}
	err := s.Enqueue(func(on driver.Stream) error { return a.pool.FreeAsync(base, on) })
	if err == nil && s.Volatile() {
		a.follow(s)
	}
	if !errors.Is(err, mr.ErrClosed) && !errors.Is(err, mr.ErrCapturing) {
		return err
	}
	f, err := s.Fence()
	if err != nil {
		return err
	}
	if f.HeldByGraph() {
		a.update(func() { a.held = append(a.held, heldBlock{base, f}) })
		return nil
	}
	return a.pool.freeAfter(base, f)
}

// follow notes a free on a volatile stream. If that fails, a trim merely does not wait for it.
func (a *Async) follow(s *mr.Stream) {
	f, _ := s.Fence()
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.unseen) == cap(a.unseen) {
		a.unseen = slices.DeleteFunc(a.unseen, func(old mr.Fence) bool {
			done, _ := old.Done()
			return done
		})
	}
	a.unseen = append(a.unseen, f)
}

// freeHeld frees the held blocks whose work is done.
func (a *Async) freeHeld() (err error) {
	var held []heldBlock
	a.update(func() { held, a.held = a.held, nil })
	held = slices.DeleteFunc(held, func(b heldBlock) bool {
		done, failed := b.fence.Done()
		if done {
			failed = a.pool.FreeAsync(b.base, a.pool.idle)
		}
		err = cmp.Or(err, failed)
		return done && failed == nil
	})
	if len(held) > 0 {
		a.update(func() { a.held = append(a.held, held...) })
	}
	return err
}

// Trim waits for the device's queued work, and has the driver give back idle memory down to keep bytes.
func (a *Async) Trim(ctx context.Context, keep int) error {
	a = a.orClosed()
	if a.pool == nil || !a.enter(false) {
		return nil
	}
	defer a.leave()
	a.update(func() { a.queued = false })
	err := a.awaitFrees(ctx)
	if err == nil {
		err = errors.Join(a.freeHeld(), a.pool.flush(), a.pool.TrimPool(a.pool.handle, keep))
	}
	if err != nil {
		a.update(func() { a.queued = true })
	}
	return err
}

// awaitFrees waits for the work before every free, bar those that an open graph holds.
func (a *Async) awaitFrees(ctx context.Context) error {
	a.mu.Lock()
	fences := slices.Clone(a.unseen)
	for _, b := range a.held {
		if b.released() {
			fences = append(fences, b.fence)
		}
	}
	a.mu.Unlock()
	for _, f := range fences {
		if err := f.Wait(ctx); err != nil {
			return err
		}
	}
	return a.pool.dev.Synchronize(ctx)
}
