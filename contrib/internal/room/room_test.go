package room_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/internal/room"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/host"
)

func TestOnlyAFreeThatNobodyTellsOfIsNoticedLate(t *testing.T) {
	for tells, delay := range map[bool]time.Duration{true: 0, false: 20 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			var waiters room.Waiters
			r, l, start := adapt.Limit(host.New(), 256), mr.Layout{Size: 256}, time.Now()
			held := must.Get(r.Allocate(l, nil))
			_, refusal := r.Allocate(l, nil)
			go func() {
				synctest.Wait()
				if assert.NoError(t, r.Deallocate(held, l, nil)); tells {
					waiters.NoteFree()
				}
			}()
			p, err := room.Await(t.Context(), &waiters, r, l, nil, 0, refusal)
			require.NoError(t, err)
			assert.Equal(t, delay, time.Since(start))
			assert.NoError(t, r.Deallocate(p, l, nil))
		})
	}
}
