package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr/trace"
)

// A set is a folder of workloads that are averaged together.
type set string

const (
	oneStream   set = "replay"
	manyStreams set = "streams"
	synthetic   set = "synthetic" // these come with the peers, and are neither priced nor averaged
)

var sets = []set{oneStream, manyStreams, synthetic}

func (s set) about() string {
	if s == manyStreams {
		return "several streams"
	}
	return "one stream"
}

// leastPeak is the live peak below which a ratio shows only the size of an allocator's first chunk.
const leastPeak = 100 * units.MiB

// A workload is a trace, with what has been measured on it.
type workload struct {
	name, path   string
	set          set
	trace        *trace.Trace
	ops, streams int
	peakLive     int64

	samples       map[string][]sample       // by contender, one a round; only the first has a smallest capacity
	onSmallDevice map[smallDeviceRun]sample // one that ran out of memory is absent
}

// load reads the workloads that the plan names.
func (p plan) load(ctx context.Context, traces, peers string) (workloads []*workload, err error) {
	var names []string
	for _, s := range sets {
		names = append(names, string(s))
		dir := filepath.Join(traces, string(s))
		if s == synthetic {
			dir = filepath.Join(peers, "traces")
		}
		files, err := os.ReadDir(dir)
		if err != nil {
			return nil, err
		}
		for _, file := range files {
			name, _, isLog := strings.Cut(file.Name(), ".csv")
			if !isLog {
				continue
			}
			names = append(names, name)
			if p.workloads != nil && !slices.Contains(p.workloads, name) && !slices.Contains(p.workloads, string(s)) {
				continue
			}
			w := &workload{name: name, path: filepath.Join(dir, file.Name()), set: s}
			if err := w.read(ctx); err != nil {
				return nil, err
			}
			if s == synthetic || w.peakLive > leastPeak {
				workloads = append(workloads, w)
			}
		}
		if p.workloads == nil && !slices.ContainsFunc(workloads, func(w *workload) bool { return w.set == s }) {
			return nil, fmt.Errorf("%s has no trace to compare on", dir)
		}
	}
	return workloads, checkNames("trace", p.workloads, names)
}

func (w *workload) read(ctx context.Context) error {
	file, err := os.Open(w.path)
	if err != nil {
		return err
	}
	defer file.Close()
	if w.trace, err = trace.Read(ctx, file, trace.ReadOptions{Name: w.path}); err != nil {
		return err
	}
	s := w.trace.Summary()
	w.ops, w.streams, w.peakLive = s.Allocations+s.Frees, s.Streams, s.PeakLive
	return nil
}

// in returns the workloads of a set.
func (c *comparison) in(s set) []*workload {
	return slices.DeleteFunc(slices.Clone(c.workloads), func(w *workload) bool { return w.set != s })
}
