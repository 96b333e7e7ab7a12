package mr

// Device returns the device of the memory, or nil if it is tied to none.
func (v View[T, P]) Device() *Device { return v.dev }

// Device is [View.Device].
func (b *Buffer[T, P]) Device() *Device { return b.asView().Device() }
