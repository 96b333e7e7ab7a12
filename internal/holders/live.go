package holders

import (
	"time"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// recentFrees is the least number of later frees during which a free can still be taken back.
const recentFrees = 1024

// Live is what a sink knows of each live block, by address. A free is recorded before it starts, and a second record
// takes it back if it fails, so the latest frees are remembered too. The zero Live is empty. Its owner locks it.
type Live[V any] struct {
	Blocks        map[driver.Addr]V
	recent, older map[driver.Addr]freed[V]
}

type freed[V any] struct {
	value V
	when  time.Time
}

// Add notes an allocation.
func (l *Live[V]) Add(addr driver.Addr, value V) {
	if l.Blocks == nil {
		l.Blocks, l.recent, l.older = map[driver.Addr]V{}, map[driver.Addr]freed[V]{}, map[driver.Addr]freed[V]{}
	}
	l.Blocks[addr] = value
}

// Remove notes the record of a free, and returns the block if it was known.
func (l *Live[V]) Remove(r mr.Record) (V, bool) {
	value, known := l.Blocks[r.Addr]
	delete(l.recent, r.Addr)
	delete(l.older, r.Addr)
	if known {
		if len(l.recent) >= recentFrees {
			clear(l.older)
			l.recent, l.older = l.older, l.recent
		}
		delete(l.Blocks, r.Addr)
		l.recent[r.Addr] = freed[V]{value, r.Time}
	}
	return value, known
}

// Restore notes the record of a failed free, and returns the block if that free had removed one.
func (l *Live[V]) Restore(r mr.Record) (none V, restored bool) {
	for _, frees := range []map[driver.Addr]freed[V]{l.recent, l.older} {
		if free, found := frees[r.Addr]; found && free.when.Equal(r.Time) {
			delete(frees, r.Addr)
			l.Blocks[r.Addr] = free.value
			return free.value, true
		}
	}
	return none, false
}
