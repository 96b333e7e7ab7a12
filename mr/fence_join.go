package mr

// A join is a fence that is made of others. It may also be held, by something whose end no stream shows: a graph can
// be launched again until it is closed, and another process can use an export until that ends. So graphs and exports
// are fences like any other, and a resource keeps memory for them without knowing of either.

import (
	"errors"
	"slices"
	"sync"
)

type join struct {
	mu        sync.Mutex // guards the fields below; only an inbox's lock is taken under it
	hold      error      // says who holds the join; nil once it is released
	parts     []Fence    // those that state has returned never change
	onRelease []func() error
	watchers  []*fenceInbox // told of the release before anyone else can see it
}

// joinFences returns a fence that completes when all the parts have.
func joinFences(parts []Fence) Fence {
	switch len(parts) {
	case 0:
		return Fence{}
	case 1:
		return parts[0]
	}
	return Fence{join: &join{parts: slices.Clone(parts)}}
}

// state first drops the leading parts that have passed, so that asking about a join again and again costs no more than
// asking about each part once.
func (j *join) state() (parts []Fence, hold error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for len(j.parts) > 0 && j.parts[0].forgettable() {
		j.parts = j.parts[1:]
	}
	return slices.Clip(j.parts), j.hold
}

// forgettable reports whether f is a simple fence that has passed, and that the race detector needs no more.
func (f Fence) forgettable() bool { return f.join == nil && f.stamp == nil && f.passed() }

// add makes a held join wait for a simple fence, or for one graph, too. That replaces the parts that it covers or that
// have passed: at once if the parts are few, and otherwise when their number has doubled.
func (j *join) add(f Fence) {
	j.mu.Lock()
	defer j.mu.Unlock()
	covered := func(old Fence) bool { return old.line == f.line || old.forgettable() }
	if len(j.parts) <= fewUses {
		j.parts = slices.DeleteFunc(slices.Clone(j.parts), covered)
	} else if len(j.parts) == cap(j.parts) {
		j.parts = prune(latestOfEach(slices.Clone(j.parts)), covered)
	}
	j.parts = append(j.parts, f)
}

// release ends the hold, and runs the callbacks that waited for that. It is repeatable.
func (j *join) release() (err error) {
	j.mu.Lock()
	callbacks := j.onRelease
	j.hold, j.onRelease = nil, nil
	fenceSource{join: j}.announce(&j.watchers)
	j.mu.Unlock()
	for _, callback := range callbacks {
		err = errors.Join(err, callback())
	}
	return err
}

// eachPart visits the simple fences and the held joins that f is made of, and reports whether every visit said true.
func (f Fence) eachPart(visit func(Fence) bool) bool {
	if f.join == nil {
		return f.line == nil || visit(f)
	}
	parts, hold := f.join.state()
	if hold != nil {
		return visit(f)
	}
	for _, part := range parts {
		if !part.in(part.mode | f.mode).eachPart(visit) {
			return false
		}
	}
	return true
}

// forEachMark visits the simple fences that f is made of, up to the first error. It fails if f is held.
func (f Fence) forEachMark(visit func(Fence) error) error {
	_, err := f.holder()
	if err == nil {
		f.eachPart(func(part Fence) bool {
			err = visit(part)
			return err == nil
		})
	}
	return err
}

// holder returns a join that holds f, with the error that says why. Both are nil if f is not held.
func (f Fence) holder() (held *join, why error) {
	f.eachPart(func(part Fence) bool {
		if part.join != nil {
			if _, why = part.join.state(); why != nil {
				held = part.join
			}
		}
		return held == nil
	})
	return held, why
}

// Held reports whether the fence stands for a graph that is still open or an export that has not ended, so that
// nothing can wait for it yet.
func (f Fence) Held() bool {
	held, _ := f.holder()
	return held != nil
}

// Queued returns a fence that is not [Fence.Held], on the part of f's work that has been queued so far. Of an open
// graph that is its launches, and an export has none.
func (f Fence) Queued() Fence {
	var uses Uses
	uses.AddFence(f)
	queued, _ := uses.queued() // it has no streams, whose fences might fail
	return queued
}

// OnRelease has callback run once the fence is no longer [Fence.Held], by the call that closes the last graph or ends
// the last export, which also returns its error. If the fence is not held, OnRelease does nothing and reports false.
func (f Fence) OnRelease(callback func() error) bool {
	for held, _ := f.holder(); held != nil; held, _ = f.holder() {
		added := held.whenReleased(func() error {
			if f.OnRelease(callback) {
				return nil
			}
			return callback()
		})
		if added {
			return true
		}
	}
	return false
}

// whenReleased has release run callback, and reports false if it is too late for that.
func (j *join) whenReleased(callback func() error) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.hold != nil {
		j.onRelease = append(j.onRelease, callback)
	}
	return j.hold != nil
}
