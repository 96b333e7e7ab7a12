package mrtest_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestCheckAsksAGivenDeviceForLittleMemory(t *testing.T) {
	dev, _ := mrtest.Device(t)
	mrtest.Check(t, func(dev *mr.Device) mr.MemoryResource[managed.Ptr] {
		return adapt.Inject(managed.New(dev), adapt.Faults{Allocate: func(_ int, l mr.Layout) error {
			assert.LessOrEqual(t, l.Size, oneMiB)
			return nil
		}})
	}, nil, mrtest.Options{Device: dev})
}
