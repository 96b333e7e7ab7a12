package models

// The manager is its device's reclaimer of last resort: any pool that finds the device full can have idle models put to
// sleep. One caller does so at a time, so that two do not both make room where once was enough.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/mr"
)

// A victim is a model that could sleep, with the bytes that this would give the device.
type victim struct {
	*Model
	bytes int
}

// sleepingKey marks the context of a sleep. A sleep that needed room itself would wait for its own end.
type sleepingKey struct{}

// evictable reports whether the model is awake, allows sleep and is not in use. The caller holds the manager's lock.
func (m *Model) evictable() bool {
	return m.maySleep() && !m.stats.Asleep && !m.removed && m.stats.Holds == 0 && !m.preparing
}

// victims returns the models that are evictable, the least recently used first. The caller holds mu, which is released
// meanwhile.
func (g *Manager) victims(size func(mr.Stats) int) (victims []victim) {
	for _, m := range g.models {
		if m.evictable() {
			victims = append(victims, victim{Model: m})
		}
	}
	g.unlocked(func() {
		for i, v := range victims {
			stats, _ := mr.StatsOf(v.memory)
			victims[i].bytes = size(stats)
		}
	})
	// A model counts in full until its sleep has ended. The device then sees the spare bytes fall, and so knows that a
	// caller who only waited for that sleep has reason to try again.
	for i, v := range victims {
		if v.leaving {
			victims[i].bytes = v.giving
		}
	}
	victims = slices.DeleteFunc(victims, func(v victim) bool { return !v.evictable() || v.bytes <= 0 })
	slices.SortFunc(victims, func(a, b victim) int { return cmp.Compare(a.lastUse, b.lastUse) })
	return victims
}

// spare counts the models that are going to sleep too, so that an allocation waits for them.
func (g *Manager) spare() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	// A pool offers what a trim would give back by itself. What is pending may be held by a graph.
	inUse := func(s mr.Stats) int { return s.Reserved.Current - s.Cached + s.Fragmented }
	return totalBytes(g.victims(inUse))
}

func totalBytes(victims []victim) (total int) {
	for _, v := range victims {
		total += v.bytes
	}
	return total
}

// choose returns the shortest run of victims that gives size bytes, or all of them, less any that the rest make
// needless. The most recently used is spared first.
func choose(victims []victim, size int) (chosen []victim) {
	total := 0
	for _, v := range victims {
		if total < size {
			chosen, total = append(chosen, v), total+v.bytes
		}
	}
	for i := len(chosen) - 1; i >= 0; i-- {
		if total-chosen[i].bytes >= size {
			total -= chosen[i].bytes
			chosen = slices.Delete(chosen, i, i+1)
		}
	}
	return chosen
}

func (g *Manager) reclaim(ctx context.Context, size int) error {
	if ctx.Value(sleepingKey{}) != nil {
		return g.dev.Refusal(size, errors.New("the sleep of a model needs room itself"))
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	before := g.sleeps
	if err := g.await(ctx, func() bool { return !g.reclaiming }); err != nil || g.sleeps != before {
		return err // another caller may have made room for both, so this one tries its allocation again
	}
	g.reclaiming = true
	defer func() {
		g.reclaiming = false
		g.broadcast()
	}()

	failed := map[*Model]bool{}
	var failures error
	for missing := size; missing > 0; {
		victims := g.victims(func(s mr.Stats) int { return s.Reserved.Current })
		victims = slices.DeleteFunc(victims, func(v victim) bool { return failed[v.Model] })
		if failures != nil && totalBytes(victims) < missing {
			return failures
		}
		if len(victims) == 0 {
			break
		}
		next := choose(victims, missing)[0]
		switch err := g.putToSleep(ctx, next); {
		case err == nil:
			missing -= next.bytes
		case ctx.Err() != nil:
			return err
		default:
			next.stats.Failures++
			failed[next.Model], failures = true, errors.Join(failures, err)
		}
	}
	return nil
}

// putToSleep is for a model that is evictable. The caller holds mu, which is released meanwhile.
func (g *Manager) putToSleep(ctx context.Context, v victim) (err error) {
	m := v.Model
	m.leaving, m.giving = true, v.bytes
	defer func() {
		m.leaving = false
		g.admitReady()
		g.broadcast()
	}()
	drop, asleep := m.opts.Backup == nil || m.stats.Dropped || m.unloaded, false
	g.unlocked(func() {
		ctx := context.WithValue(ctx, sleepingKey{}, true)
		if !drop {
			err = m.memory.Sleep(ctx, m.opts.Backup)
			drop = errors.Is(err, mr.ErrOutOfMemory) && m.opts.Reload != nil && !m.memory.Asleep()
		}
		if drop {
			err = m.memory.Sleep(ctx, nil)
		}
		asleep = m.memory.Asleep()
	})
	if asleep {
		m.stats.Asleep, m.stats.Dropped = true, drop
		m.stats.Sleeps++
		g.sleeps++
		m.noteEvent()
	}
	if asleep && err == nil {
		return nil
	}
	return fmt.Errorf("putting model %q to sleep: %w", m.name, cmp.Or(err, errors.New("its memory stayed awake")))
}
