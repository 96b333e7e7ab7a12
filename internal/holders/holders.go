// Package holders sums live memory by label and call site.
package holders

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr"
)

// A Sum collects holders. The zero Sum is empty.
type Sum struct {
	sites  map[string]string // by stack: resolving one is slow, and most blocks share theirs
	byName map[string]mr.Holder
}

// Add counts memory allocated under a label, which may be empty.
func (s *Sum) Add(label string, stack mr.Stack, bytes, blocks int) {
	if s.sites == nil {
		s.sites, s.byName = map[string]string{}, map[string]mr.Holder{}
	}
	key := raw.Bytes(stack)
	name, resolved := s.sites[string(key)]
	if !resolved {
		name = stack.String()
		s.sites[string(key)] = name
	}
	if label != "" {
		name = label + ": " + name
	}
	old := s.byName[name]
	s.byName[name] = mr.Holder{Name: name, Bytes: old.Bytes + bytes, Blocks: old.Blocks + blocks}
}

// Sorted returns the holders, largest first.
func (s *Sum) Sorted() []mr.Holder {
	return slices.SortedFunc(maps.Values(s.byName), func(a, b mr.Holder) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Name, b.Name))
	})
}
