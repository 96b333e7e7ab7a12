package mr

import (
	"errors"
	"slices"
)

// Undo runs undo, which takes back part of a call that has failed, and returns its error. The fault may fail that too,
// and the caller of the failed call has nothing to try again with. So the device then keeps undo, and runs it after
// each [Device.Synchronize], at [Device.Close] and before its context goes, until it succeeds.
// A nil device runs it once.
func (d *Device) Undo(undo func() error) error {
	if undo == nil {
		return errNilFunction
	}
	err := undo()
	if d != nil && err != nil {
		d.undos.Add(undo)
	}
	return err
}

// UndoInBackground is [Device.Undo] on another goroutine, for a clean-up that may wait for work which its caller must
// not. The channel is closed once undo has been tried. [Device.Close] waits for that, so undo must not call it.
func (d *Device) UndoInBackground(undo func() error) (tried <-chan struct{}) {
	done := make(chan struct{})
	if d == nil {
		defer close(done)
		_ = d.Undo(undo)
		return done
	}
	d.mu.Lock()
	d.background = append(d.background, done)
	d.mu.Unlock()
	go func() {
		defer close(done)
		d.discard(undo)
		d.mu.Lock()
		defer d.mu.Unlock()
		d.background = slices.DeleteFunc(d.background, func(other chan struct{}) bool { return other == done })
	}()
	return done
}

// awaitBackground waits for the calls of UndoInBackground so far.
func (d *Device) awaitBackground() {
	d.mu.Lock()
	running := slices.Clone(d.background)
	d.mu.Unlock()
	for _, done := range running {
		<-done
	}
}

// discard is Undo for a clean-up whose failure the caller can do nothing about.
func (d *Device) discard(cleanUp func() error) { _ = d.Undo(cleanUp) }

// retryUndos runs the undos that have failed so far, unless the context has gone.
func (d *Device) retryUndos() error {
	d.mu.Lock()
	if d.users == 0 {
		d.mu.Unlock()
		return nil
	}
	d.users++
	d.mu.Unlock()
	return errors.Join(d.undos.Run(), d.release())
}
