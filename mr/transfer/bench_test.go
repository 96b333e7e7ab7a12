package transfer_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// BenchmarkOverlap reports the time of a transfer whose file and copies are both slow, over the time that the faster
// of the two takes alone. Without overlap that is 2, and the target is 1.2.
func BenchmarkOverlap(b *testing.B) {
	const size, chunks, delay = 8 << 20, 32, 4 * time.Millisecond
	for name, move := range map[string]direction{"load": load, "save": save} {
		b.Run(name, func(b *testing.B) {
			gpu := sim.New(sim.Config{})
			dev := must.Get(mr.OpenDriver(gpu, 0))
			defer dev.Close()
			s := must.Get(dev.NewStream())
			buf := must.Get(mr.Make[byte](device.New(dev), size, s))
			defer buf.Free()
			pause := func() { time.Sleep(delay) }
			slowCopy := sim.Kernel{Run: func(_, _ [][]byte) { pause() }}
			timed := func(total *time.Duration, f func()) {
				start := time.Now()
				f()
				require.NoError(b, s.Synchronize(b.Context()))
				*total += time.Since(start)
			}
			var file, copies, both time.Duration
			for b.Loop() {
				timed(&file, func() {
					for range chunks {
						pause()
					}
				})
				timed(&copies, func() {
					for range chunks {
						must.Do(gpu.Launch(s.Handle(), slowCopy))
					}
				})
				timed(&both, func() {
					// Each call of the file is followed by a copy, which this kernel delays.
					must.Do(move(b.Context(), buf, func(p []byte, _ int64) (int, error) {
						pause()
						return len(p), gpu.Launch(s.Handle(), slowCopy)
					}, 0, s, none))
				})
			}
			b.ReportMetric(float64(both)/float64(min(file, copies)), "x-alone")
		})
	}
}
