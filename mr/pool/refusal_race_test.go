package pool_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

func TestARequestIsNotRefusedOnceAnotherHasFoundRoomOnTheDevice(t *testing.T) {
	const size = 2 << 20
	for _, room := range []int{0, size} {
		devs, _ := mrtest.Devices(t, sim.Config{Capacity: 2 * size})
		outside := must.Get(mr.Make[byte](device.New(devs[0]), 2*size, nil))
		p := must.Get(pool.NewPaged(devs[0], pool.Options{}))
		// The callback stands for other goroutines, which act while the pool's lock is released.
		var other *mr.Buffer[byte, device.Ptr]
		p.OnPressure(func(int) bool {
			if other == nil {
				must.Do(outside.Free())
				other = must.Get(mr.Make[byte](p, size, nil))
			}
			return false
		})
		l := mr.Layout{Size: size, Room: room}
		if ptr, err := p.Allocate(l, nil); assert.NoError(t, err) {
			assert.NoError(t, p.Deallocate(ptr, l, nil))
		}
		assert.NoError(t, other.Free())
		assert.NoError(t, p.Close())
	}
}
