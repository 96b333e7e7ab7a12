package pool

// Choosing where in the cached memory a block goes: one free block, a run of blocks that need no wait, or a run behind
// a wait for other streams. Each function returns a held block, or 0.

import (
	"cmp"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// ownerOfRest returns who gets what r leaves of new memory. That is idle, unless only r's stream may use it yet.
func (e *engine) ownerOfRest(r *request, inStreamOrder bool) blocks.Owner {
	rest := e.idle
	if inStreamOrder {
		rest = e.cacheOf(r.stream)
		e.markDue(rest)
	}
	return rest.heap.Young()
}

func (e *engine) cut(id blocks.ID, r *request, rest blocks.Owner) blocks.ID {
	b := e.table.At(id)
	from := units.RoundUp(b.Addr, r.align)
	if e.keepsWhole(r) {
		return e.table.Cut(id, from, b.End(), rest)
	}
	return e.table.Cut(id, from, from+r.size, rest)
}

// takeFit holds the smaller of the first fits in r's own heap and in the idle heap.
func (e *engine) takeFit(r *request) blocks.ID {
	id := e.firstFit(e.cacheOf(r.stream).heap, r)
	if idle := e.firstFit(e.idle.heap, r); id == 0 || idle != 0 && e.table.At(idle).Size < e.table.At(id).Size {
		id = idle
	}
	if id == 0 {
		return 0
	}
	return e.cut(id, r, e.table.At(id).Owner)
}

func (e *engine) firstFit(h *blocks.Heap, r *request) blocks.ID {
	// Few blocks that are barely large enough are aligned too. After some tries, skip to sizes that always fit.
	const tries = 16
	misaligned := 0
	for _, least := range [...]int{r.size, r.size + r.align - blocks.Unit} {
		for id := range e.table.From(h, least) {
			b := e.table.At(id)
			if units.RoundUp(b.Addr, r.align)+r.size > b.End() {
				if misaligned++; misaligned == tries {
					break
				}
			} else if e.mayUseBlock(b, r) {
				return id
			}
		}
		if misaligned < tries {
			break
		}
	}
	return 0
}

// keepsWhole reports whether r takes all of whatever block it gets.
func (e *engine) keepsWhole(r *request) bool {
	return e.private != nil && e.private.noSplit ||
		e.opts.MaxSplitSize > 0 && r.size >= e.opts.MaxSplitSize && !r.growthFailed
}

// mayUseBlock reports whether the options and the pool's graphs let r have a block that is large enough.
func (e *engine) mayUseBlock(b *blocks.Block, r *request) bool {
	const defaultWaste = 20 << 20
	switch limit := e.opts.MaxSplitSize; {
	case e.launchMayOverwrite(b.Addr, r.stream):
		return false
	case limit == 0 || r.growthFailed || b.Size < limit:
		return true
	default:
		return r.size >= limit && b.Size-r.size < cmp.Or(e.opts.MaxUnsplitWaste, defaultWaste)
	}
}

// collectAndFit collects finished frees within r's reach, and holds a block or a run of blocks that r can use without a
// wait. Unless it is thorough, it leaves the stream caches their allowances.
func (e *engine) collectAndFit(r *request, thorough bool) blocks.ID {
	// r can already use the blocks of its own cache. They need to be idle only to merge with other streams' blocks, or
	// for the backing to take them.
	spared := e.cacheOf(r.stream)
	if e.contention > 0 || thorough && !e.backing.canMoveBusy(r.stream) {
		spared = nil
	}
	switch first := reachFor(r.size); {
	case !thorough:
		r.fenceErr = e.collectDue(spared, r.reach)
	case r.reach == first || r.reach == everyCache && len(e.busy) <= first:
		r.fenceErr = e.collect(spared, first)
	default: // a cache is aged once for its frees, but busy streams would be asked again at every refusal
		r.fenceErr = cmp.Or(r.fenceErr, e.ageBusy(spared, r.reach))
	}
	if thorough && r.reach == everyCache {
		r.fenceErr = cmp.Or(r.fenceErr, e.collectWhileFruitful())
	}
	return e.takeFitOrRun(r)
}

// takeFitOrRun holds a block or a run of blocks that r can use without a wait.
func (e *engine) takeFitOrRun(r *request) blocks.ID {
	if id := e.takeFit(r); id != 0 {
		return id
	}
	cache := e.cacheOf(r.stream)
	if cache.heap == e.idle.heap || !cache.hasOld && e.idle.heap.Empty() {
		return 0 // with one owner there are no runs
	}
	q := r.search(func(o blocks.Owner) bool { return e.usableWithoutWait(o, cache) })
	var site blocks.Site
	if r.reach != everyCache {
		q.Reach = r.reach
		site = e.table.BestSite(site, e.idle.heap, &q)
	}
	site = e.table.BestSite(site, cache.heap, &q)
	if site.First == 0 || e.launchMayOverwrite(site.Addr, r.stream) || e.opts.MaxSplitSize > 0 && !r.growthFailed {
		return 0
	}
	var buffer [8]blocks.Part
	return e.table.Fuse(e.table.Claim(buffer[:0], site, &q))
}

func (r *request) search(usable func(blocks.Owner) bool) blocks.Search {
	return blocks.Search{Size: r.size, Align: r.align, Usable: usable}
}

// usableWithoutWait reports whether a cache's stream can use an owner's blocks at once.
func (e *engine) usableWithoutWait(o blocks.Owner, cache *streamCache) bool {
	return o == e.idle.heap.Young() || o == cache.heap.Young() || o == cache.heap.Old()
}

// canWaitFor reports whether s could be made to wait for the work on an owner's blocks.
func (e *engine) canWaitFor(o blocks.Owner, s *mr.Stream) bool {
	if s == nil || s.Capturing() || !o.Free() {
		return false
	}
	cache := e.cacheOwning(o) // one with no old generation was out of reach, or could not get a fence
	return cache == e.idle || cache.stream == s || cache.hasOld && (e.private == nil || !cache.stream.Capturing())
}

// takeFromOtherStreams holds a run of blocks for r from the stream caches within its reach, and makes r's stream wait
// for the work on them. Whoever gets the memory next comes after that stream, and so after that work too.
func (e *engine) takeFromOtherStreams(r *request) (blocks.ID, error) {
	q := r.search(func(o blocks.Owner) bool { return e.canWaitFor(o, r.stream) })
	site := e.table.BestSiteAmong(func(yield func(*blocks.Heap) bool) {
		for _, cache := range e.visited {
			if cache.hasOld && !yield(cache.heap) {
				return
			}
		}
	}, &q)
	if site.First == 0 || e.launchMayOverwrite(site.Addr, r.stream) {
		return 0, nil
	}
	parts := e.table.Claim(nil, site, &q)
	awaited := map[blocks.Owner]bool{}
	for _, part := range parts {
		if awaited[part.Owner] {
			continue
		}
		awaited[part.Owner] = true
		if _, err := e.waitFor(part.Owner, r.stream); err != nil {
			e.table.Unclaim(parts)
			return 0, err
		}
	}
	return e.table.Fuse(parts), nil
}

// waitFor orders s after the work on an owner's blocks, and returns the fence on that work.
func (e *engine) waitFor(o blocks.Owner, s *mr.Stream) (mr.Fence, error) {
	f, err := e.fenceOf(o)
	if err != nil || e.usableWithoutWait(o, e.cacheOf(s)) {
		return f, err
	}
	if f.Held() {
		return f, errCaptureBegan
	}
	if err := s.WaitFor(f); err != nil {
		return f, err
	}
	e.stats.StreamWaits++
	return f, nil
}
