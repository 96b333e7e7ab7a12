package sim_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpumr/gpumr/mr/driver"
)

func TestDuplicateOfADescriptorImportsThePage(t *testing.T) {
	owner, guest := racing(t), racing(t)
	base, pages := owner.mapped(1)
	fd := must(owner.ExportPage(pages[0]))
	duplicate := must(unix.Dup(fd))
	defer unix.Close(duplicate)
	require.NoError(t, unix.Close(fd))

	imported, at := must(guest.ImportPage(duplicate)), must(guest.Reserve(page, 0))
	guest.ok(guest.Map(at, page, imported), guest.Grant(at, page, 0), guest.Write(at+5, []byte{9}))
	owner.holds(base+5, 1, 9)
	guest.ok(guest.Unmap(at, page), guest.ReleasePage(imported))
	require.Zero(t, guest.gpu.Used(0))

	owner.ok(owner.Unmap(base, page), owner.ReleasePage(pages[0]))
	require.ErrorIs(t, errOf(guest.ImportPage(duplicate)), driver.ErrInvalidPointer)
	require.ErrorIs(t, errOf(guest.ImportPage(-1)), unix.EBADF)
}
