// Package allocconf reads allocator settings in the grammar of PyTorch's PYTORCH_CUDA_ALLOC_CONF: pairs of key:value
// joined by commas, where a value is one token or a list of such pairs in brackets. White space is dropped everywhere.
package allocconf

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpumr/gpumr/internal/units"
)

// Settings are the values that have an effect. Zero values stand for keys that were not given. Sizes are in bytes.
type Settings struct {
	MaxSplitSize, MaxUnsplitWaste, ChunkSize int
	PinnedInitialSize                        int
	CollectionThreshold                      float64
	MemoryFraction                           *float64
	Paging, Async                            *bool
	Round                                    func(size int) int

	// Unneeded says, for each key that is valid and has no effect, why it needs none.
	Unneeded map[string]string
}

// defaultChunkSize is PyTorch's, which bounds other keys.
const defaultChunkSize = 20 * units.MiB

// Parse reads settings. A repeated key's last value wins.
func Parse(text string) (Settings, error) {
	s := Settings{Unneeded: map[string]string{}}
	err := eachPair(text, func(name, value string) error {
		k, known := keys[name]
		if !known {
			names := strings.Join(slices.Sorted(maps.Keys(keys)), ", ")
			return fmt.Errorf("unknown key %q; the keys are %s", name, names)
		}
		if k.unneeded != "" {
			s.Unneeded[name] = k.unneeded
		}
		return k.set(&s, value)
	})
	if err != nil {
		return Settings{}, err
	}
	least := cmp.Or(s.ChunkSize, defaultChunkSize)
	err = cmp.Or(atLeast("max_split_size_mb", s.MaxSplitSize, least),
		atLeast("max_non_split_rounding_mb", s.MaxUnsplitWaste, least))
	s.MaxUnsplitWaste = cmp.Or(s.MaxUnsplitWaste, s.ChunkSize)
	return s, err
}

func atLeast(name string, size, least int) error {
	if size != 0 && size < least {
		return fmt.Errorf("%q is %s: want at least large_segment_size_mb, which is %s",
			name, units.Format(size), units.Format(least))
	}
	return nil
}

// eachPair visits the pairs of a list. Its error quotes the pair as it was written.
func eachPair(text string, visit func(key, value string) error) error {
	for text != "" {
		var pair string
		pair, text = cutPair(text)
		packed := strings.Join(strings.Fields(pair), "")
		if packed == "" && strings.TrimSpace(text) == "" {
			break
		}
		err := errors.New("want key:value")
		if key, value, _ := strings.Cut(packed, ":"); key != "" && value != "" {
			err = visit(key, value)
		}
		if err != nil {
			return fmt.Errorf("in %q: %w", strings.TrimSpace(pair), err)
		}
	}
	return nil
}

// cutPair cuts text at the first comma outside brackets.
func cutPair(text string) (pair, rest string) {
	inList := false
	for i, c := range text {
		switch {
		case c == '[' || c == ']':
			inList = c == '['
		case c == ',' && !inList:
			return text[:i], text[i+1:]
		}
	}
	return text, ""
}

func eachInList(value string, visit func(key, value string) error) error {
	inner, opened := strings.CutPrefix(value, "[")
	inner, closed := strings.CutSuffix(inner, "]")
	if !opened || !closed {
		return errors.New("want a list such as [key:value,key:value]")
	}
	return eachPair(inner, visit)
}
