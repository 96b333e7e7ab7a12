//go:build cgo

package cmr

// KnownStreams returns how many streams the allocator remembers.
func KnownStreams(a *Allocator) int {
	a.streams.mu.Lock()
	defer a.streams.mu.Unlock()
	return len(a.streams.known)
}
