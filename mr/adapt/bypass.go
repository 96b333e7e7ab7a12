package adapt

import (
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/bypass"
)

func init() {
	bypass.Load = func(layer any) *atomic.Int64 { return layer.(interface{ load() *atomic.Int64 }).load() }
}

func (a *audience) load() *atomic.Int64 { return &a.size }

func (o *Ordered[P]) load() *atomic.Int64 { return &o.tracked }
