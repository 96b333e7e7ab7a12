package spin

import (
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOneHolderAtATime(t *testing.T) {
	const goroutines, rounds = 8, 20_000
	var (
		m     Mutex
		count int
		group sync.WaitGroup
	)
	for range goroutines {
		group.Go(func() {
			for round := range rounds {
				m.Lock()
				seen := count
				if round%1000 == 0 {
					for range 4 * yields { // a long section, which sends waiters to sleep
						runtime.Gosched()
					}
				}
				count = seen + 1
				m.Unlock()
			}
		})
	}
	group.Wait()
	assert.Equal(t, goroutines*rounds, count)
}
