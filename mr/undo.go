package mr

import "errors"

// Undo runs undo, which takes back part of a call that has failed, and returns its error. The fault may fail that too,
// and the caller of the failed call has nothing to try again with. So the device then keeps undo, and runs it after
// each [Device.Synchronize] and at [Device.Close], until it succeeds. A nil device runs it once.
func (d *Device) Undo(undo func() error) error {
	if undo == nil {
		return errNilFunction
	}
	err := undo()
	if d != nil && err != nil {
		d.putOff(undo)
	}
	return err
}

func (d *Device) putOff(undo func() error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.undos = append(d.undos, undo)
}

// retryUndos takes them off the list first, since one may synchronize the device.
func (d *Device) retryUndos() (err error) {
	d.mu.Lock()
	undos := d.undos
	d.undos = nil
	d.mu.Unlock()
	for _, undo := range undos {
		err = errors.Join(err, d.Undo(undo))
	}
	return err
}
