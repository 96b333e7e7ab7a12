package profile_test

import (
	"bytes"
	"errors"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	pprof "github.com/google/pprof/profile"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/profile"
)

var update = flag.Bool("update", false, "rewrite the sample profile; use -trimpath too")

type resource = mr.MemoryResource[device.Ptr]

const mib = 1 << 20

func newPool(t testing.TB, opts pool.Options) *pool.Pool[device.Ptr] {
	dev, _ := mrtest.Device(t)
	p, err := pool.New(device.New(dev), opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

func loadWeights(t *testing.T, r resource) {
	for range 3 {
		buf, err := mr.Make[byte](r, 64*mib, nil)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, buf.Free()) })
	}
}

func runSteps(t *testing.T, r resource) {
	for range 10 {
		buf, err := mr.Make[byte](r, 32*mib, nil)
		require.NoError(t, err)
		require.NoError(t, buf.Free())
	}
}

func parse(t *testing.T, p *profile.Profile) *pprof.Profile {
	var file bytes.Buffer
	require.NoError(t, p.Write(&file))
	parsed, err := pprof.Parse(&file)
	require.NoError(t, err)
	return parsed
}

func TestGoToolPprofNamesTheAllocatingFunction(t *testing.T) {
	p := profile.New(profile.Options{})
	o := adapt.Observe(newPool(t, pool.Options{}), p)
	loadWeights(t, o.Label("model"))
	runSteps(t, o.Label("request"))
	var file bytes.Buffer
	require.NoError(t, p.Write(&file))
	fresh, kept := filepath.Join(t.TempDir(), "gpu.pprof"), filepath.Join("testdata", "sample.pprof")
	require.NoError(t, os.WriteFile(fresh, file.Bytes(), 0o600))
	if *update {
		require.NoError(t, os.WriteFile(kept, file.Bytes(), 0o600))
	}

	top := func(args ...string) string {
		out, err := exec.Command("go", append([]string{"tool", "pprof", "-top"}, args...)...).CombinedOutput()
		require.NoError(t, err, "%s", out)
		return string(out)
	}
	for _, path := range []string{fresh, kept} {
		inUse := top(path)
		assert.Regexp(t, `(?m)^ *192MB +100%.*profile_test\.loadWeights$`, inUse)
		assert.NotContains(t, inUse, "runSteps")
	}
	assert.Regexp(t, `(?m)^ *320MB .*profile_test\.runSteps$`, top("-alloc_space", "-tagfocus=label=request", fresh))
}

func TestFiguresAndTagsWithAndWithoutOtherSinks(t *testing.T) {
	for name, other := range map[string]adapt.Sink{"alone": nil, "in company": &adapt.Tracker{}} {
		t.Run(name, func(t *testing.T) {
			p := profile.New(profile.Options{Rate: 1})
			r, l := adapt.Observe(newPool(t, pool.Options{}), p, other).Label("a\n<b>"), mr.Layout{Size: 10}
			var blocks [3]device.Ptr
			for i := range blocks {
				blocks[i], _ = r.Allocate(l, nil)
			}
			require.NoError(t, r.Deallocate(blocks[0], l, nil))
			require.Error(t, r.Deallocate(blocks[0], l, nil))
			require.Error(t, r.Deallocate(blocks[1], mr.Layout{Size: 11}, nil))

			samples := parse(t, p).Sample
			require.Len(t, samples, 1)
			assert.Equal(t, []int64{3, 30, 2, 20}, samples[0].Value)
			tags := map[string][]string{"label": {"a\n<b>"}, "kind": {"device"}, "device": {"0"}}
			assert.Equal(t, tags, samples[0].Label)
			require.NoError(t, errors.Join(r.Deallocate(blocks[1], l, nil), r.Deallocate(blocks[2], l, nil)))
			assert.Equal(t, []int64{3, 30, 0, 0}, parse(t, p).Sample[0].Value)
		})
	}
}

func TestAFreeMissedWhileDetachedIsMadeUpForWhenTheAddressReturns(t *testing.T) {
	p := profile.New(profile.Options{Rate: 1})
	o, l := adapt.Observe(newPool(t, pool.Options{})), mr.Layout{Size: 100}
	for range 2 {
		detach := o.Attach(p)
		block, err := o.Allocate(l, nil)
		detach()
		require.NoError(t, errors.Join(err, o.Deallocate(block, l, nil)))
	}
	assert.Equal(t, []int64{2, 200, 1, 100}, parse(t, p).Sample[0].Value)
}

func TestRefusalsNameTheLargestHolders(t *testing.T) {
	o := adapt.Observe(newPool(t, pool.Options{MaxSize: 256 * mib}), &profile.Profile{})
	runSteps(t, o)
	loadWeights(t, o)
	_, err := o.Allocate(mr.Layout{Size: 128 * mib}, nil)
	assert.Regexp(t, `largest holders: "\S+loadWeights \S+" \(192 MiB\); `, err)
}

func TestUnsampledCallsAllocateNothing(t *testing.T) {
	p := profile.New(profile.Options{Rate: 1 << 60})
	below := must.Get(pool.New(device.New(testgpu.Polled(t, sim.Config{}).Device(0)), pool.Options{}))
	defer below.Close()
	o, l := adapt.Observe(below, p), mr.Layout{Size: 1}
	assert.Zero(t, testing.AllocsPerRun(1000, func() {
		block, _ := o.Allocate(l, nil)
		_ = o.Deallocate(block, l, nil)
	}))
	assert.Empty(t, parse(t, p).Sample)
}

func TestANilWriterIsRefused(t *testing.T) {
	assert.ErrorContains(t, new(profile.Profile).Write(nil), "nil")
}

func TestAProfiledResourceKeepsTheContract(t *testing.T) {
	mrtest.Check(t, device.New, func(_ testing.TB, upstream resource) resource {
		return adapt.Observe(upstream, profile.New(profile.Options{Rate: 4096}))
	}, mrtest.Options{})
}

func TestConcurrentCallersDoNotTakeEachOthersSamples(t *testing.T) {
	const callers, rounds, large = 4, 50_000, 1 << 40
	p := profile.New(profile.Options{Rate: 1 << 30})
	var (
		group  sync.WaitGroup
		missed atomic.Int64
	)
	for range callers {
		group.Go(func() {
			for range rounds {
				if p.Wants(mr.Allocated, 256, large) == adapt.NoRecord {
					missed.Add(1)
				}
			}
		})
	}
	group.Wait()
	assert.Zero(t, missed.Load(), "a block of a thousand times the rate is always sampled")
}
