package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

// A contender is an allocator that can replay a workload.
type contender struct {
	name  string
	ours  bool
	whole bool // it takes the whole device at once, so its reserved peak says nothing
	run   func(ctx context.Context, w *workload, j job) (sample, error)
}

// A job is one run of a contender.
type job struct {
	capacity    int
	warmTime    time.Duration
	minCapacity bool
}

// A sample is the result of a job, and in part the line that a peer prints.
type sample struct {
	Ops          int                `json:"ops"`
	PeakLive     int64              `json:"peak_live"`
	PeakReserved int64              `json:"peak_reserved"`
	MinCapacity  int                `json:"min_capacity"`
	NsPerOp      float64            `json:"ns_per_op"`
	DriverCalls  map[string]float64 `json:"driver_calls"` // per operation
	Error        string             `json:"error"`

	mapCalls, moved float64 // per warm pass; peers do not count the bytes
}

// contenders returns our pools, and the peers that are safe for concurrent use as ours are.
func contenders(peers string) (all []contender) {
	for _, r := range lineup.All {
		if r.Pooled {
			all = append(all, ours(r))
		}
	}
	for _, name := range []string{
		"rmm-pool", "rmm-pool-whole", "rmm-arena", "rmm-binning", "thrust-sync", "torch", "torch-expandable",
	} {
		all = append(all, peer(peers, name))
	}
	return all
}

func ours(r lineup.Resource) contender {
	return contender{name: r.Name, ours: true, run: func(ctx context.Context, w *workload, j job) (sample, error) {
		target := lineup.Target{Capacity: j.capacity}
		runtime.GC() // earlier runs' garbage is not this one's
		result, err := target.Replay(ctx, w.trace, r, trace.ReplayOptions{WarmPasses: 1, WarmTime: j.warmTime})
		s := sample{
			PeakReserved: result.PeakReserved, NsPerOp: result.NsPerOp,
			mapCalls: result.MapCallsPerPass, moved: result.MovedPerPass,
		}
		if err == nil && j.minCapacity {
			s.MinCapacity, err = target.MinCapacity(ctx, w.trace, r, trace.ReplayOptions{})
		}
		return s, err
	}}
}

func peer(dir, name string) contender {
	program, _, _ := strings.Cut(name, "-")
	env := slices.DeleteFunc(os.Environ(), func(setting string) bool { return strings.HasPrefix(setting, "PYTORCH_") })
	if name == "torch-expandable" {
		env = append(env, "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
	}
	run := func(ctx context.Context, w *workload, j job) (sample, error) {
		cmd := exec.CommandContext(ctx, filepath.Join(dir, "bin", program), name, w.path,
			"--capacity", fmt.Sprint(j.capacity), "--seconds", fmt.Sprint(j.warmTime.Seconds()))
		if j.minCapacity {
			cmd.Args = append(cmd.Args, "--min-capacity")
		}
		var complaint strings.Builder
		cmd.Env, cmd.Stderr = env, &complaint
		line, failure := cmd.Output()
		s, err := parseSample(line, w)
		if failure != nil && !errors.Is(err, mr.ErrOutOfMemory) {
			return sample{}, fmt.Errorf("%w %s", failure, complaint.String())
		}
		return s, err
	}
	who := contender{name: name, whole: name == "rmm-pool-whole" || name == "rmm-arena", run: run}
	if program == "thrust" {
		return withSearchTimeout(who)
	}
	return who
}

// withSearchTimeout searches for a peer's smallest device in this process, so that each try can have a timeout. On a
// device that it barely fits, Thrust's pool can take minutes over a pass of milliseconds. That counts as not fitting.
func withSearchTimeout(who contender) contender {
	const patience = 3 * time.Second
	run := who.run
	who.run = func(ctx context.Context, w *workload, j job) (sample, error) {
		s, err := run(ctx, w, job{capacity: j.capacity, warmTime: j.warmTime})
		if err != nil || !j.minCapacity {
			return s, err
		}
		s.MinCapacity, err = w.trace.MinCapacity(func(capacity int) error {
			ctx, cancel := context.WithTimeoutCause(ctx, patience, mr.ErrOutOfMemory)
			defer cancel()
			if _, err := run(ctx, w, job{capacity: capacity}); err != nil {
				return cmp.Or(context.Cause(ctx), err)
			}
			return nil
		})
		return s, err
	}
	return who
}

// parseSample reads a peer's line, and checks that the peer saw the same work as we did.
func parseSample(line []byte, w *workload) (s sample, err error) {
	switch err := json.Unmarshal(line, &s); {
	case err != nil:
		return s, err
	case s.Ops != w.ops || s.PeakLive != w.peakLive:
		return s, fmt.Errorf("it read %d operations and a peak of %d bytes, not %d and %d",
			s.Ops, s.PeakLive, w.ops, w.peakLive)
	case s.Error != "":
		return s, mr.ErrOutOfMemory // the only one that a peer reports this way
	}
	s.mapCalls = s.DriverCalls["cuMemMap"] * float64(s.Ops)
	return s, nil
}
