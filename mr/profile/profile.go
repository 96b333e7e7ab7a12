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
	sampler sampler

	mu    sync.Mutex // guards the fields below
	sites map[siteKey]*site
	live  holders.Live[block]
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
func New(opts Options) *Profile { return &Profile{sampler: sampler{rate: opts.Rate}} }

// Wants implements [adapt.Sink].
func (p *Profile) Wants(a mr.Action, addr driver.Addr, size int) adapt.Detail {
	switch {
	case a == mr.Allocated:
		if tick := p.sampler.count(size); tick.due() && p.sampler.picks(tick, size) {
			return adapt.RecordWithStack
		}
	case a == mr.Freed && p.sampler.isMarked(uintptr(addr)) && p.holds(addr), a == mr.FreeFailed:
		return adapt.PlainRecord
	}
	return adapt.NoRecord
}

func (p *Profile) holds(addr driver.Addr) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.live.Blocks[addr].site != nil
}

// Record implements [adapt.Sink].
func (p *Profile) Record(r mr.Record) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.Action == mr.FreeFailed {
		if sample, sampled := p.live.Restore(r); sampled {
			p.countInUse(r.Addr, sample, 1)
		}
		return
	}
	// At an allocation, this finds a block that was freed while the profile was detached.
	if sample, sampled := p.live.Remove(r); sampled {
		p.countInUse(r.Addr, sample, -1)
	}
	if r.Action == mr.Allocated {
		blocks := p.sampler.take(r.Layout.Size)
		sample := block{p.siteOf(r), amount{blocks, blocks * int64(r.Layout.Size)}}
		sample.site.allocated.add(sample.amount, 1)
		p.live.Add(r.Addr, sample)
		p.countInUse(r.Addr, sample, 1)
	}
}

func (p *Profile) siteOf(r mr.Record) *site {
	if p.sites == nil {
		p.sites = map[siteKey]*site{}
	}
	key := siteKey{string(raw.Bytes(r.Stack)), r.Label, r.Kind, r.Device}
	if p.sites[key] == nil {
		p.sites[key] = &site{siteKey: key, pcs: r.Stack}
	}
	return p.sites[key]
}

// countInUse adds a sample to its site's memory in use if change is 1, and takes it away if that is -1.
func (p *Profile) countInUse(addr driver.Addr, sample block, change int) {
	sample.site.inUse.add(sample.amount, int64(change))
	p.sampler.setMark(uintptr(addr), change)
}

// copySites returns the sites as they are now, in a fixed order.
func (p *Profile) copySites() []site {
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
