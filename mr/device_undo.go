package mr

import "errors"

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
