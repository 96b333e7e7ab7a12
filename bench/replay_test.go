package bench

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/caching"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/profile"
	"github.com/gpumr/gpumr/mr/trace"
)

// BenchmarkReplay replays each trace on each resource. An iteration is a warm pass, and ns/op is the time for one
// allocation or free in the median one.
func BenchmarkReplay(b *testing.B) {
	eachTrace(b, func(b *testing.B, t *trace.Trace) {
		for _, r := range openTarget(b).Resources() {
			b.Run("resource="+r.Name, func(b *testing.B) { timeReplay(b, t, r) })
		}
	})
}

// BenchmarkProfiling is BenchmarkReplay on the caching allocator, with and without a profile at its default rate.
func BenchmarkProfiling(b *testing.B) {
	off, err := lineup.Named("caching")
	require.NoError(b, err)
	on := off
	on.Open = func(dev *mr.Device, maxSize int) (lineup.Memory, io.Closer, error) {
		memory, closer, err := off.Open(dev, maxSize)
		if err == nil {
			memory.(*caching.Allocator[device.Ptr]).Observer().Attach(profile.New(profile.Options{}))
		}
		return memory, closer, err
	}
	eachTrace(b, func(b *testing.B, t *trace.Trace) {
		b.Run("profile=off", func(b *testing.B) { timeReplay(b, t, off) })
		b.Run("profile=on", func(b *testing.B) { timeReplay(b, t, on) })
	})
}

func timeReplay(b *testing.B, t *trace.Trace, r lineup.Resource) {
	target := openTarget(b)
	result, err := target.Replay(b.Context(), t, r, trace.ReplayOptions{WarmPasses: b.N})
	if errors.Is(err, mr.ErrOutOfMemory) && !target.Simulated() {
		b.Skip(err)
	}
	require.NoError(b, err)
	b.ReportMetric(result.NsPerOp, "ns/op")
	b.ReportMetric(float64(result.PeakReserved)/float64(t.Summary().PeakLive), "reserved/live")
	if target.Simulated() {
		b.ReportMetric(result.DriverCallsPerOp, "driver-calls/op")
	}
}

func eachTrace(b *testing.B, run func(*testing.B, *trace.Trace)) {
	for _, t := range []*trace.Trace{trace.GenerateTraining(12), trace.GenerateServing(100)} {
		b.Run("trace="+t.Name, func(b *testing.B) { run(b, t) })
	}
	dir := os.Getenv("GPUMR_TRACES")
	if dir == "" {
		return
	}
	files, err := os.ReadDir(filepath.Join(dir, "replay"))
	require.NoError(b, err)
	for _, file := range files {
		b.Run("trace="+strings.TrimSuffix(file.Name(), ".csv.gz"), func(b *testing.B) {
			data, err := os.ReadFile(filepath.Join(dir, "replay", file.Name()))
			require.NoError(b, err)
			t, err := trace.Read(b.Context(), bytes.NewReader(data), trace.ReadOptions{Name: file.Name()})
			require.NoError(b, err)
			run(b, t)
		})
	}
}
