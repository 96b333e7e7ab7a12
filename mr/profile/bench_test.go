package profile_test

import (
	"testing"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/profile"
)

// BenchmarkOverhead times an allocation and its free on a pool, under an idle observer, and under a profile.
func BenchmarkOverhead(b *testing.B) {
	p := newPool(b, pool.Options{})
	s, l := mrtest.Stream(b, p.Device()), mr.Layout{Size: 8 * mib}
	run := func(name string, r resource) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				block, _ := r.Allocate(l, s)
				_ = r.Deallocate(block, l, s)
			}
		})
	}
	run("pool", p)
	run("observed", adapt.Observe(p))
	run("profiled", adapt.Observe(p, profile.New(profile.Options{})))
}
