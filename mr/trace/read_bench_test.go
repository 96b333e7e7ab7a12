package trace_test

import (
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/rmmcsv"
	"github.com/gpumr/gpumr/internal/testkit/testtraces"
	"github.com/gpumr/gpumr/mr/trace"
)

// churn yields n rows that allocate and free at random among a thousand addresses.
func churn(n int, yield func(rmmcsv.Row)) {
	random := rand.New(rand.NewPCG(1, 2))
	var live [1000]int64
	for i := range n {
		slot := random.IntN(len(live))
		row := rmmcsv.Row{Time: time.Duration(i) * 7 * time.Microsecond, Pointer: 0x7f3a40000000 + uint64(slot)<<22}
		if live[slot] == 0 {
			live[slot] = 512 << random.IntN(13)
			row.Size = live[slot]
		} else {
			row.Action, row.Size, live[slot] = rmmcsv.Free, live[slot], 0
		}
		yield(row)
	}
}

func generatedLog(n int) string {
	text := []byte(rmmcsv.Header)
	churn(n, func(row rmmcsv.Row) { text = rmmcsv.Append(text, row) })
	return string(text)
}

// generators make a file of n events in each format.
func generators(tb testing.TB) map[trace.Format]func(n int) string {
	return map[trace.Format]func(int) string{
		trace.RMMLog: generatedLog,
		trace.PyTorchSnapshot: func(n int) string {
			return written(tb, mustRead(tb, generatedLog(n)), trace.PyTorchSnapshot)
		},
		trace.PyTorchProfile: func(n int) string {
			var events []string
			churn(n, func(row rmmcsv.Row) {
				if row.Action == rmmcsv.Free {
					row.Size = -row.Size
				}
				args := fmt.Sprintf(`"Addr": %d, "Bytes": %d`, row.Pointer, row.Size)
				events = append(events, memoryEvent(fmt.Sprint(row.Time.Microseconds()), args))
			})
			return profileOf(events...)
		},
		trace.Minimalloc: func(n int) string {
			text := []byte("id,lower,upper,size\n")
			for i := range n / 2 {
				text = fmt.Appendf(text, "%d,%d,%d,512\n", i, i, i+1+i*7%100)
			}
			return string(text)
		},
	}
}

// BenchmarkRead reads each format at two sizes, where equal rates mean linear time, and then each other form of file.
func BenchmarkRead(b *testing.B) {
	run := func(name string, events int, file func() string) {
		b.Run(name, func(b *testing.B) {
			data := file()
			b.SetBytes(int64(len(data)))
			b.ReportAllocs()
			for b.Loop() {
				mustRead(b, data)
			}
			b.ReportMetric(float64(events*b.N)/b.Elapsed().Seconds(), "events/s")
		})
	}
	generate := generators(b)
	for _, format := range slices.Sorted(maps.Keys(generate)) {
		for _, n := range []int{100_000, 1_000_000} {
			run(fmt.Sprintf("format=%s/events=%d", format, n), n, func() string { return generate[format](n) })
		}
	}
	const n = 100_000
	runForm := func(format trace.Format, form string, save func(string) string) {
		run(fmt.Sprintf("format=%s/form=%s", format, form), n, func() string { return save(generate[format](n)) })
	}
	for _, form := range slices.Sorted(maps.Keys(savedForms)) {
		runForm(trace.RMMLog, form, savedForms[form])
	}
	for _, format := range []trace.Format{trace.Minimalloc, trace.PyTorchProfile, trace.PyTorchSnapshot} {
		runForm(format, "gzip", gzipped)
	}
	runForm(trace.PyTorchSnapshot, "HTML", func(snapshot string) string { return memoryVizPage(snapshot) })
}

// BenchmarkSnapshotBesidePython times Read, and then pickle.loads alone on the same bytes as many times.
func BenchmarkSnapshotBesidePython(b *testing.B) {
	const script = `import pickle, sys, time
data, n, total = sys.stdin.buffer.read(), int(sys.argv[1]), 0
for _ in range(n):
    start = time.perf_counter_ns()
    snapshot = pickle.loads(data)
    total += time.perf_counter_ns() - start
    del snapshot
print(total / n, end="")`
	for _, name := range realSnapshots {
		b.Run(path.Base(name), func(b *testing.B) {
			file, err := os.ReadFile(testtraces.Path(b, name))
			require.NoError(b, err)
			data := string(file)
			b.ReportAllocs()
			for b.Loop() {
				mustRead(b, data)
			}
			nanos, err := strconv.ParseFloat(strings.TrimSpace(python(b, data, "-c", script, strconv.Itoa(b.N))), 64)
			require.NoError(b, err)
			b.ReportMetric(nanos, "python-ns/op")
		})
	}
}

func BenchmarkWrite(b *testing.B) {
	const events = 100_000
	tr := mustRead(b, generatedLog(events))
	for _, format := range []trace.Format{trace.RMMLog, trace.PyTorchSnapshot} {
		b.Run("format="+string(format), func(b *testing.B) {
			for b.Loop() {
				require.NoError(b, tr.Write(b.Context(), io.Discard, format))
			}
			b.ReportMetric(float64(events*b.N)/b.Elapsed().Seconds(), "events/s")
		})
	}
}
