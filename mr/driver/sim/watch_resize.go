package sim

import (
	"slices"

	"github.com/gpumr/gpumr/mr/driver"
)

// Resize runs resize, which changes the size of the live block at addr. The bytes that it gains are judged as those of
// [Watcher.Allocate] are, and the bytes that it loses as those of [Watcher.Free].
func (w *Watcher) Resize(addr driver.Addr, from, to int, o Order, resize func() error) error {
	w.gpu.mu.Lock()
	forgotten := from > 0 && w.liveBlockAt(addr) == nil // its memory has been unmapped since
	w.gpu.mu.Unlock()
	if forgotten {
		return resize()
	}
	if to < from {
		// The end becomes a block of its own, which is then freed.
		w.divide(addr, to)
		err := w.Free(addr+driver.Addr(to), o, resize)
		if err != nil {
			w.unite(addr, to)
		}
		return err
	}
	end := addr + driver.Addr(from)
	_, err := w.Allocate(to-from, o, func() (driver.Addr, error) { return end, resize() })
	if err == nil && to > from {
		w.unite(addr, from)
	}
	return err
}

// liveBlockAt returns the watcher's live block that starts at addr, or nil. It needs the lock.
func (w *Watcher) liveBlockAt(addr driver.Addr) *watchedBlock {
	span, _ := w.gpu.watched.At(int(addr))
	for _, b := range span.Value {
		if b.watcher == w && b.Addr == addr && b.freed == nil {
			return b
		}
	}
	return nil
}

// divide ends the block at addr after size bytes, and makes another of the rest.
func (w *Watcher) divide(addr driver.Addr, size int) {
	w.gpu.mu.Lock()
	defer w.gpu.mu.Unlock()
	if b := w.liveBlockAt(addr); b != nil && size > 0 && size < b.Size {
		rest := *b
		rest.Range, b.Size = Range{addr + driver.Addr(size), b.Size - size}, size
		// If the block grows back, its new bytes follow the old ones as the next block would.
		b.lifetime.end()
		b.lifetime, rest.lifetime = w.gpu.newLifetime(b.allocated), w.gpu.newLifetime(b.allocated)
		w.replace(rest.Range, b, &rest)
	}
}

// unite adds to the block of size bytes at addr the one behind it.
func (w *Watcher) unite(addr driver.Addr, size int) {
	w.gpu.mu.Lock()
	defer w.gpu.mu.Unlock()
	if b, rest := w.liveBlockAt(addr), w.liveBlockAt(addr+driver.Addr(size)); b != nil && rest != nil && b != rest {
		b.Size += rest.Size
		rest.lifetime.end()
		w.replace(rest.Range, rest, b)
	}
}

// replace puts one block in the place of another within a range. It needs the lock.
func (w *Watcher) replace(r Range, old, with *watchedBlock) {
	lo, hi := r.bounds()
	w.gpu.watched.Update(lo, hi, func(blocks []*watchedBlock) []*watchedBlock {
		blocks = slices.Clone(blocks)
		if i := slices.Index(blocks, old); i >= 0 {
			blocks[i] = with
		}
		return blocks
	})
}
