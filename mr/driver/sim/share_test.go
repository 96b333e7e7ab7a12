package sim_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
)

func TestTwoSimulatorsShareMemoryInEventOrder(t *testing.T) {
	owner, guest := racing(t), racing(t)
	x := owner.alloc(1000)
	base, size, err := owner.Base(x + 999)
	require.NoError(t, err)
	require.True(t, base == x && size == 1024)
	e := must(owner.NewEvent(driver.Interprocess))
	memory, event := must(owner.ExportMemory(x)), must(owner.ExportEvent(e))
	release := owner.gpu.Hold(owner.a)
	owner.ok(owner.Fill(x, 3, 1000, owner.a), owner.Record(e, owner.a))

	y, ready, own := must(guest.ImportMemory(memory)), must(guest.ImportEvent(event)), guest.alloc(1000)
	require.NotEqual(t, x, y)
	require.Equal(t, 1, guest.gpu.Live().Imports)
	require.False(t, must(guest.Done(ready)))
	guest.ok(guest.Wait(guest.a, ready), guest.Copy(own, y, 1000, guest.a))
	guest.misused(guest.CloseMemory(y), "has not waited")
	release()
	<-guest.Notify(ready)
	guest.sync(guest.a)
	guest.holds(own, 1000, 3)

	owner.misused(owner.Free(driver.DeviceMemory, x), "open in another process")
	guest.misused(errOf(guest.ImportMemory(memory)), "already open")
	guest.misused(guest.Record(ready, guest.a), "imported event")
	guest.ok(guest.CloseMemory(y), guest.DestroyEvent(ready))
	owner.ok(owner.Free(driver.DeviceMemory, x), owner.DestroyEvent(e))
	require.ErrorIs(t, errOf(guest.ImportMemory(memory)), driver.ErrInvalidPointer)
	require.ErrorIs(t, errOf(guest.ImportEvent(event)), driver.ErrInvalidPointer)
}

func TestSharingRefusesWhatDriversDo(t *testing.T) {
	r := racing(t)
	x := r.alloc(512)
	token := must(r.ExportMemory(x))
	require.ErrorContains(t, errOf(r.ImportMemory(token)), "what it exported")
	require.ErrorIs(t, errOf(racing(t).ImportEvent(token)), driver.ErrInvalidPointer)
	paged, _ := r.mapped(1)
	_, _, err := r.Base(paged)
	require.ErrorIs(t, err, driver.ErrInvalidPointer)
	r.misused(errOf(r.ExportMemory(x+256)), "256 bytes into")
	r.misused(errOf(r.ExportEvent(r.mark(r.a))), "Interprocess")
}
