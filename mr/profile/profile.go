// Package profile shows GPU memory in go tool pprof, by call site and label, and serves that and more over HTTP.
//
// A [Profile] is a sink for an [adapt.Observer]. It samples, so it can stay on in production.
package profile

import (
	"cmp"
	"slices"
	"sync"

	"github.com/gpumr/gpumr/internal/holders"
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/internal/sample"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/driver"
)

// Options are the options of [New].
type Options struct {
	// Rate is the mean number of bytes allocated between samples; 1 gives exact figures. Zero or less means 512 KiB,
	// raised for as long as that would take more than 2,000 samples a second.
	Rate int
}

// A Profile is an [adapt.Sink] that estimates the memory in use, and all that was ever allocated, by call site and
// label. While it is attached, out-of-memory errors name the largest holders. The zero Profile has the default options.
//
// It keeps a few hundred bytes for each pair of call site and label, for good: do not label with request ids.
type Profile struct {
	sampler sample.Sampler

	mu    sync.Mutex // guards the fields below
	sites map[siteKey]*site
	live  map[driver.Addr]block
}

func init() {
	sample.Of = func(sink any) *sample.Sampler {
		if p, _ := sink.(*Profile); p != nil {
			return &p.sampler
		}
		return nil
	}
}

type siteKey struct {
	stack, label string
	kind         mr.Kind
	device       int
}

// A site sums the samples with one key. Its figures are whole, so that frees bring them back to exactly 0.
type site struct {
	siteKey
	pcs              mr.Stack
	allocated, inUse amount
}

type amount struct{ blocks, bytes int64 }

func (a *amount) add(b amount, sign int64) {
	a.blocks += sign * b.blocks
	a.bytes += sign * b.bytes
}

// A block is a live sample.
type block struct {
	site *site
	amount
}

// New returns an empty profile.
func New(opts Options) *Profile { return &Profile{sampler: sample.Sampler{Rate: opts.Rate}} }

// Wants implements [adapt.Sink].
func (p *Profile) Wants(a mr.Action, addr driver.Addr, size int) adapt.Detail {
	switch {
	case p == nil:
	case a == mr.Allocated:
		if tick := p.sampler.Count(size); tick.Due() && p.sampler.Picks(tick, size) {
			return adapt.RecordWithStack
		}
	case a == mr.Freed && p.sampler.Marked(uintptr(addr)) && p.holds(addr):
		return adapt.PlainRecord
	}
	return adapt.NoRecord
}

func (p *Profile) holds(addr driver.Addr) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.live[addr].site != nil
}

// Record implements [adapt.Sink].
func (p *Profile) Record(r mr.Record) (undo func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	old, sampled := p.live[r.Addr]
	switch {
	case r.Action == mr.Allocated:
		blocks := p.sampler.Take(r.Layout.Size)
		s := block{p.siteOf(r), amount{blocks, blocks * int64(r.Layout.Size)}}
		s.site.allocated.add(s.amount, 1)
		p.remember(r.Addr, s)
	case r.Action == mr.Freed && sampled:
		p.forget(r.Addr)
		addr := r.Addr
		return func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.remember(addr, old)
		}
	}
	return nil
}

func (p *Profile) siteOf(r mr.Record) *site {
	if p.sites == nil {
		p.sites, p.live = map[siteKey]*site{}, map[driver.Addr]block{}
	}
	key := siteKey{string(raw.Bytes(r.Stack)), r.Label, r.Kind, r.Device}
	if p.sites[key] == nil {
		p.sites[key] = &site{siteKey: key, pcs: r.Stack}
	}
	return p.sites[key]
}

func (p *Profile) remember(addr driver.Addr, s block) {
	p.forget(addr) // in case it was freed while the profile was detached
	p.live[addr] = s
	s.site.inUse.add(s.amount, 1)
	p.sampler.Mark(uintptr(addr), 1)
}

func (p *Profile) forget(addr driver.Addr) {
	s, sampled := p.live[addr]
	if !sampled {
		return
	}
	delete(p.live, addr)
	s.site.inUse.add(s.amount, -1)
	p.sampler.Mark(uintptr(addr), -1)
}

// copySites returns the sites as they are now, in a fixed order.
func (p *Profile) copySites() []site {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	sites := make([]site, 0, len(p.sites))
	for _, s := range p.sites {
		sites = append(sites, *s)
	}
	p.mu.Unlock()
	slices.SortFunc(sites, func(a, b site) int {
		return cmp.Or(cmp.Compare(a.stack, b.stack), cmp.Compare(a.label, b.label),
			cmp.Compare(a.kind, b.kind), cmp.Compare(a.device, b.device))
	})
	return sites
}

// Holders estimates the memory in use by label and call site, largest first.
func (p *Profile) Holders() []mr.Holder {
	var sum holders.Sum
	for _, s := range p.copySites() {
		if s.inUse.blocks > 0 {
			sum.Add(s.label, s.pcs, int(s.inUse.bytes), int(s.inUse.blocks))
		}
	}
	return sum.Sorted()
}
