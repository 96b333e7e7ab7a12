package adapt

import (
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/bypass"
)

func init() {
	bypass.Load = func(layer any) *atomic.Int64 { return layer.(interface{ load() *atomic.Int64 }).load() }
}

func (a *audience) load() *atomic.Int64 { return &a.size }

// load also leaves it to the upstream to report live blocks, as this layer will see only some calls.
func (o *Ordered[P]) load() *atomic.Int64 {
	o.skipped = true
	return &o.tracked
}
