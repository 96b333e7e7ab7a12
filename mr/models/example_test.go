package models_test

import (
	"context"
	"fmt"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

func Example() {
	ctx, dev := context.Background(), must.Get(mr.OpenDriver(sim.New(sim.Config{Capacity: 48 << 20}), 0))
	defer dev.Close()
	manager := must.Get(models.New(dev))
	var all []*models.Model
	for _, name := range []string{"chat", "code"} {
		p := must.Get(pool.NewPaged(dev, pool.Options{}))
		defer p.Close()
		var weights *mr.Buffer[byte, device.Ptr]
		defer func() { _ = weights.Free() }()
		all = append(all, must.Get(manager.Add(name, p, models.Options{
			Backup: pinned.New(dev),
			Load: func(ctx context.Context) (err error) {
				weights, err = mr.MakeContext[byte](ctx, p, 32<<20, nil)
				return err
			},
		})))
	}
	defer manager.Close()

	for _, m := range []*models.Model{all[0], all[1], all[0]} {
		release := must.Get(m.Hold(ctx))
		fmt.Println(m.Name(), "is held; asleep:", all[0].Stats().Asleep, all[1].Stats().Asleep)
		release()
	}
	// Output:
	// chat is held; asleep: false false
	// code is held; asleep: true false
	// chat is held; asleep: false true
}
