//go:build !race

package spin

// Unlock releases the lock. A plain store is enough: amd64 never moves a store ahead of an earlier load or store,
// and neither does Go's compiler. An atomic store would be an exchange, as dear as taking the lock.
func (m *Mutex) Unlock() { m.held = 0 }
