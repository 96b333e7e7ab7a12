package allocconf

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/gpumr/gpumr/internal/bytesize"
	"github.com/gpumr/gpumr/internal/units"
)

type key struct {
	set      func(s *Settings, value string) error
	unneeded string // why it has no effect, if it has none
}

// honoured is a key whose value goes to the settings.
func honoured[T any](parse func(string) (T, error), store func(*Settings, T)) key {
	return key{set: func(s *Settings, text string) error {
		value, err := parse(text)
		store(s, value)
		return err
	}}
}

// unneeded is a key whose value is only checked.
func unneeded[T any](parse func(string) (T, error), why string) key {
	k := honoured(parse, func(*Settings, T) {})
	k.unneeded = why
	return k
}

const (
	oneRange      = "all streams share one address range, of eight times the device's memory or as much as can be had"
	unlockedCalls = "chunks are always taken from the driver with the pool's lock released"
	pinnedChunks  = "pinned memory is taken in large chunks, so pinning is rare; pinned.Register pins your own"
)

var keys = map[string]key{
	"max_split_size_mb":         honoured(mebibytesOver(0), func(s *Settings, n int) { s.MaxSplitSize = n }),
	"max_non_split_rounding_mb": honoured(mebibytesOver(0), func(s *Settings, n int) { s.MaxUnsplitWaste = n }),
	"large_segment_size_mb":     honoured(mebibytesOver(10), func(s *Settings, n int) { s.ChunkSize = n }),

	"garbage_collection_threshold": honoured(threshold, func(s *Settings, f float64) { s.CollectionThreshold = f }),
	"per_process_memory_fraction":  honoured(fraction, func(s *Settings, f float64) { s.MemoryFraction = &f }),

	"roundup_power2_divisions": honoured(parseDivisions, func(s *Settings, d divisions) { s.Round = d.round }),
	"expandable_segments":      honoured(boolean, func(s *Settings, on bool) { s.Paging = &on }),
	"backend":                  honoured(isAsync, func(s *Settings, async bool) { s.Async = &async }),

	"pinned_reserve_segment_size_mb": honoured(mebibytes, func(s *Settings, n int) { s.PinnedInitialSize = n }),

	"expandable_segments_reserve":          unneeded(reserve, oneRange),
	"expandable_segments_reserve_by_class": unneeded(reserveByClass, oneRange),
	"release_lock_on_cudamalloc":           unneeded(boolean, unlockedCalls),
	"release_lock_on_hipmalloc":            unneeded(boolean, unlockedCalls),
	"pinned_use_cuda_host_register":        unneeded(boolean, pinnedChunks),
	"pinned_use_hip_host_register":         unneeded(boolean, pinnedChunks),
	"pinned_num_register_threads":          unneeded(threads, pinnedChunks),

	"graph_capture_record_stream_reuse": unneeded(boolean,
		"a private pool reuses at once what a capturing stream frees"),
	"throw_on_cudamalloc_oom": unneeded(boolean,
		"a request over the fraction never reaches the driver, and Allocate never waits before it fails"),
	"pinned_use_background_threads": unneeded(boolean,
		"an allocation looks only at each stream's oldest events, which needs no thread"),
	"pinned_free_catch_all": unneeded(boolean,
		"a free returns its error, and never panics"),
	"pinned_max_round_threshold_mb": unneeded(mebibytes,
		"pinned blocks are rounded to 256 bytes, not to a power of two"),
	"pinned_max_cached_size_mb": unneeded(mebibytes,
		"a large pinned block is split for smaller requests once freed; Options.Pinned can cap the pool"),
}

func boolean(text string) (bool, error) {
	if text != "True" && text != "False" {
		return false, errors.New("want True or False")
	}
	return text == "True", nil
}

func isAsync(text string) (bool, error) {
	if names := []string{"native", "cudaMallocAsync", "hipMallocAsync"}; !slices.Contains(names, text) {
		return false, fmt.Errorf("want one of %s", strings.Join(names, ", "))
	}
	return text != "native", nil
}

// mebibytes reads a size whose unit, if it has none, is MiB.
func mebibytes(text string) (int, error) {
	if strings.Trim(text, "0123456789.") == "" {
		text += "MiB"
	}
	return bytesize.Parse(text)
}

func mebibytesOver(bound int) func(string) (int, error) {
	return func(text string) (int, error) {
		size, err := mebibytes(text)
		if err == nil && size <= bound*units.MiB {
			err = fmt.Errorf("want more than %d MiB", bound)
		}
		return size, err
	}
}

func fraction(text string) (float64, error) {
	if f, err := strconv.ParseFloat(text, 64); err == nil && f >= 0 && f <= 1 {
		return f, nil
	}
	return 0, errors.New("want a number from 0 to 1")
}

func threshold(text string) (float64, error) {
	if f, _ := fraction(text); f > 0 && f < 1 {
		return f, nil
	}
	return 0, errors.New("want a number above 0 and below 1")
}

// powerOfTwo reads one, or 0.
func powerOfTwo(text string) (int, error) {
	if n, err := strconv.Atoi(text); err == nil && n >= 0 && n&(n-1) == 0 {
		return n, nil
	}
	return 0, errors.New("want a power of two")
}

func threads(text string) (int, error) {
	if n, _ := powerOfTwo(text); n >= 1 && n <= 128 {
		return n, nil
	}
	return 0, errors.New("want a power of two up to 128")
}

// reserve checks a share of the device, such as 1.5, or a size, such as 40G.
func reserve(text string) (int, error) { return mebibytesOver(0)(text) }

func reserveByClass(text string) (int, error) {
	return 0, eachInList(text, func(_, value string) error {
		_, err := reserve(value)
		return err
	})
}
