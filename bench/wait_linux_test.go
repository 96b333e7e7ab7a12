package bench

import (
	"fmt"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/poll"
)

// BenchmarkWaits reports how late the end of work is noticed, as the median and as a ratio to what is allowed: a tenth
// of the work's length, or 50 µs. It also reports the share of one core that all the waiters take together.
func BenchmarkWaits(b *testing.B) {
	const µs = time.Microsecond
	for _, waiters := range []int{1, 16, 256} {
		for _, length := range []time.Duration{150 * µs, 600 * µs, 1500 * µs, 5000 * µs, 20_000 * µs, 200_000 * µs} {
			b.Run(fmt.Sprintf("waiters=%d/work=%v", waiters, length), func(b *testing.B) {
				late := make([]time.Duration, waiters*b.N)
				start, cpu := time.Now(), cpuTime(b)
				var all sync.WaitGroup
				for own := range slices.Chunk(late, b.N) {
					all.Go(func() {
						for i := range own {
							end := time.Now().Add(length + length*time.Duration(i%8)/100) // so as to meet every phase
							assert.NoError(b, poll.Until(b.Context(), func() (bool, error) {
								return time.Until(end) <= 0, nil
							}, nil))
							own[i] = time.Since(end)
						}
					})
				}
				all.Wait()
				b.ReportMetric(float64(cpuTime(b)-cpu)/float64(time.Since(start)), "cores")
				slices.Sort(late)
				b.ReportMetric(float64(late[len(late)/2])/float64(µs), "late-µs")
				b.ReportMetric(float64(late[len(late)/2])/float64(max(length/10, 50*µs)), "late/allowed")
			})
		}
	}
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
