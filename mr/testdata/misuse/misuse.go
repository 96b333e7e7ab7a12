// Package misuse must not compile. Each line marked "refused" has to be reported, and no other.
package misuse

import (
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pinned"
)

func misuse(dev *mr.Device) {
	onDevice, _ := mr.Make[float32](device.New(dev), 1, nil)
	onHost, _ := mr.Make[float32](pinned.New(dev), 1, nil)
	integers, _ := mr.Make[int32](device.New(dev), 1, nil)

	_ = mr.Elements(onHost)
	_ = mr.Elements(onDevice) // refused
	_ = onHost.Ptr().Host()
	_ = onDevice.Ptr().Host() // refused
	_ = device.New(dev).Deallocate(onDevice.Ptr(), mr.Layout{}, nil)
	_ = device.New(dev).Deallocate(onHost.Ptr(), mr.Layout{}, nil) // refused
	_ = mr.Copy(onDevice, onHost, nil)
	_ = mr.Copy(onDevice, integers, nil) // refused
}
