package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/trace"
)

// A contender is an allocator that can replay a workload.
type contender struct {
	name           string
	ours           bool
	whole          bool // it takes the whole device at once, so its reserved peak says nothing
	ignoresStreams bool // it is unsafe on several streams, and so no rival there
	run            func(ctx context.Context, w *workload, t trial) (sample, error)
}

// A trial is one run of a contender: a cold pass, and warm ones until there have been so many and the time is up.
type trial struct {
	capacity    int
	warmPasses  int
	warmTime    time.Duration
	minCapacity bool
}

// A sample is the result of a trial, and in part the line that a peer prints.
type sample struct {
	Ops              int          `json:"ops"`
	PeakLive         int64        `json:"peak_live"`
	PeakReserved     int64        `json:"peak_reserved"`
	ColdCalls        lineup.Calls `json:"cold_calls"`
	WarmPasses       int          `json:"warm_passes"`
	WarmPeakReserved int64        `json:"warm_peak_reserved"`
	WarmCalls        lineup.Calls `json:"warm_calls"` // of all warm passes together
	NsPerOp          float64      `json:"ns_per_op"`
	MinCapacity      int          `json:"min_capacity"`
	Error            string       `json:"error"`

	moved float64 // bytes per warm pass, which peers do not count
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
	return contender{name: r.Name, ours: true, run: func(ctx context.Context, w *workload, t trial) (sample, error) {
		target := lineup.Target{Capacity: t.capacity}
		runtime.GC() // earlier runs' garbage is not this one's
		opts := trace.ReplayOptions{WarmPasses: t.warmPasses, WarmTime: t.warmTime}
		result, err := target.Replay(ctx, w.trace, r, opts)
		s := sample{
			PeakReserved: result.PeakReserved, ColdCalls: result.ColdCalls,
			WarmPasses: result.WarmPasses, WarmPeakReserved: result.WarmPeakReserved, WarmCalls: result.WarmCalls,
			NsPerOp: result.NsPerOp, moved: result.MovedPerPass,
		}
		if err == nil && t.minCapacity {
			s.MinCapacity, err = target.MinCapacity(ctx, w.trace, r, trace.ReplayOptions{})
		}
		return s, err
	}}
}

func peer(dir, name string) contender {
	program, _, _ := strings.Cut(name, "-")
	run := func(ctx context.Context, w *workload, t trial) (sample, error) {
		cmd := exec.CommandContext(ctx, filepath.Join(dir, "bin", program), name, w.path,
			"--capacity", fmt.Sprint(t.capacity), "--passes", fmt.Sprint(t.warmPasses),
			"--seconds", fmt.Sprint(t.warmTime.Seconds()))
		if t.minCapacity {
			cmd.Args = append(cmd.Args, "--min-capacity")
		}
		var complaint strings.Builder
		cmd.Stderr = &complaint
		line, failure := cmd.Output()
		s, err := parseSample(line, w)
		if failure != nil && !errors.Is(err, mr.ErrOutOfMemory) {
			return sample{}, fmt.Errorf("%w %s(run bench/peers/build)", failure, complaint.String())
		}
		return s, err
	}
	who := contender{name: name, whole: name == "rmm-pool-whole" || name == "rmm-arena", run: run}
	if program == "thrust" {
		who.ignoresStreams = true
		return withSearchTimeout(who)
	}
	return who
}

// withSearchTimeout searches for a peer's smallest device in this process, so that each try can have a timeout. On a
// device that it barely fits, Thrust's pool can take minutes over a pass of milliseconds. That counts as not fitting.
func withSearchTimeout(who contender) contender {
	const patience = 3 * time.Second
	run := who.run
	who.run = func(ctx context.Context, w *workload, t trial) (sample, error) {
		s, err := run(ctx, w, trial{capacity: t.capacity, warmPasses: t.warmPasses, warmTime: t.warmTime})
		if err != nil || !t.minCapacity {
			return s, err
		}
		s.MinCapacity, err = w.trace.MinCapacity(func(capacity int) error {
			ctx, cancel := context.WithTimeoutCause(ctx, patience, mr.ErrOutOfMemory)
			defer cancel()
			if _, err := run(ctx, w, trial{capacity: capacity}); err != nil {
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
	return s, nil
}
