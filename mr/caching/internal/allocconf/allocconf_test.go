package allocconf

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/units"
)

const mib = units.MiB

func mustParse(t *testing.T, text string) Settings {
	t.Helper()
	s, err := Parse(text)
	require.NoError(t, err)
	return s
}

func TestSyntax(t *testing.T) {
	for text, want := range map[string]int{
		"":                               0,
		" \n":                            0,
		"max_split_size_mb:128":          128 * mib,
		" max_split _size_mb : 1 28 ,\t": 128 * mib,
		"max_split_size_mb:64,backend:native,max_split_size_mb:32": 32 * mib,
		"max_split_size_mb:16,large_segment_size_mb:12":            16 * mib,
		"max_split_size_mb:4GiB":                                   4 << 30,
		"max_split_size_mb:2TiB":                                   2 << 40,
		"max_split_size_mb:1.5GiB":                                 3 << 29,
	} {
		assert.Equal(t, want, mustParse(t, text).MaxSplitSize, text)
	}
}

func TestHonouredKeys(t *testing.T) {
	assert.Equal(t, Settings{
		MaxSplitSize: 128 * mib, MaxUnsplitWaste: 64 * mib, ChunkSize: 32 * mib, PinnedInitialSize: 8 * mib,
		CollectionThreshold: 0.6, MemoryFraction: new(0.0), Paging: new(false), Unneeded: map[string]string{},
	}, mustParse(t, `max_split_size_mb:128, max_non_split_rounding_mb:64, large_segment_size_mb:32,
		pinned_reserve_segment_size_mb:8, garbage_collection_threshold:0.6, per_process_memory_fraction:0,
		expandable_segments:False`))
	assert.Equal(t, 32*mib, mustParse(t, "large_segment_size_mb:32").MaxUnsplitWaste)
	for name, async := range map[string]bool{"native": false, "cudaMallocAsync": true, "hipMallocAsync": true} {
		assert.Equal(t, &async, mustParse(t, "backend:"+name).Async, name)
	}
}

func TestEveryOtherKeyOfPyTorchSaysWhyItIsNotNeeded(t *testing.T) {
	for _, pair := range []string{
		"expandable_segments_reserve:40G", "expandable_segments_reserve:0.5",
		"expandable_segments_reserve_by_class:[compute:1.5,copy:2G]",
		"release_lock_on_cudamalloc:True", "release_lock_on_hipmalloc:False",
		"graph_capture_record_stream_reuse:True", "throw_on_cudamalloc_oom:True",
		"pinned_use_cuda_host_register:True", "pinned_use_hip_host_register:True", "pinned_num_register_threads:8",
		"pinned_use_background_threads:True", "pinned_free_catch_all:True",
		"pinned_max_round_threshold_mb:128", "pinned_max_cached_size_mb:0",
	} {
		key, _, _ := strings.Cut(pair, ":")
		assert.NotEmpty(t, mustParse(t, pair).Unneeded[key], pair)
	}
}

func TestErrorsQuoteTheBadPart(t *testing.T) {
	for _, bad := range []string{
		"max_split_size_mb:" + strings.Repeat("9", 400), "max_split_size_mb:9000000TiB", "max_split_size_mb:-1",
		"max_split_size_mb:NaN", "max_split_size_mb:4 potatoes", "max_split_size_mb:", "max_split_size_mb:0",
		"max_spilt_size_mb:128", "max_split_size_mb=128", ":1", "max_split_size_mb:128;backend:native",
		"large_segment_size_mb:10", "expandable_segments:true", "backend:jemalloc",
		"garbage_collection_threshold:1", "garbage_collection_threshold:0",
		"per_process_memory_fraction:1.1", "per_process_memory_fraction:NaN", "per_process_memory_fraction:-0.1",
		"roundup_power2_divisions:3", "roundup_power2_divisions:[256:3]", "roundup_power2_divisions:[0:2]",
		"roundup_power2_divisions:[256:1", "roundup_power2_divisions:[[256:1]]", "pinned_num_register_threads:256",
		"expandable_segments_reserve:0", "expandable_segments_reserve_by_class:1",
		"expandable_segments_reserve_by_class:[a:b]",
	} {
		_, err := Parse("backend:native, " + bad)
		assert.ErrorContains(t, err, `"`+bad+`"`)
	}
	for text, want := range map[string]string{
		"backend:native,,backend:native":                        `in "": want key:value`,
		"max_split_size_mb:19":                                  `"max_split_size_mb" is 19 MiB: want at least`,
		"max_non_split_rounding_mb:30,large_segment_size_mb:40": `"max_non_split_rounding_mb" is 30 MiB`,
	} {
		_, err := Parse(text)
		assert.ErrorContains(t, err, want)
	}
}

func TestRoundingToDivisionsOfAPowerOfTwo(t *testing.T) {
	for value, sizes := range map[string]map[int]int{
		"4": {1200 << 10: 1280 << 10, 1 << 20: 1 << 20, 2000: 2000, 2049: 2560, 1<<40 + 1: 5 << 38},
		"1": {1200 << 10: 1200 << 10},
		"[256:1,512:2,>:8]": {
			3 * mib: 3 * mib, 300 * mib: 300 * mib, 600 * mib: 768 * mib, 1025 * mib: 1152 * mib, 1<<50 + 1: 9 << 47,
		},
		"[2:2,16:4]": {5000: 6144, 2*mib + 1: 3 * mib, 9 * mib: 9 * mib, 17 * mib: 20 * mib, 33 * mib: 33 * mib},
	} {
		round := mustParse(t, "roundup_power2_divisions:"+value).Round
		for size, want := range sizes {
			assert.Equal(t, want, round(size), "%d under %s", size, value)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("max_split_size_mb:128,roundup_power2_divisions:[256:1,512:2,>:8],expandable_segments:True", 1200<<10)
	f.Add("roundup_power2_divisions:4611686018427387904", 1<<60)
	f.Fuzz(func(t *testing.T, text string, size int) {
		s, err := Parse(text)
		if err == nil && s.Round != nil && size > 0 && size <= 1<<61 {
			assert.GreaterOrEqual(t, s.Round(size), size)
			assert.Less(t, s.Round(size), 2*size)
		}
	})
}
