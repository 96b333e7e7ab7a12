package dl_test

import (
	"os"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver/internal/dl"
)

func TestOpenTakesTheFirstLibraryThatLoads(t *testing.T) {
	lib, err := dl.Open("libgpumr-absent.so", "libc.so.6", "libm.so.6")
	require.NoError(t, err)
	assert.Equal(t, "libc.so.6", lib.Path())

	getpid, err := lib.Symbol("getpid")
	require.NoError(t, err)
	pid, _, _ := purego.SyscallN(getpid)
	assert.Equal(t, os.Getpid(), int(int32(pid)))

	for _, name := range []string{"gpumr_absent", "getpid\x00x"} {
		_, err = lib.Symbol(name)
		assert.EqualError(t, err, "libc.so.6 has no symbol "+name)
	}
}

func TestOpenGivesEachReason(t *testing.T) {
	_, err := dl.Open("libgpumr-absent.so", "", "libc.so.6\x00x", "libgpumr-absent.so.1", os.DevNull)
	assert.NotContains(t, err.Error(), "absent.so.1", "it only repeats the first reason")
	assert.ErrorContains(t, err, os.DevNull+": ")
	assert.ErrorContains(t, err, "libgpumr-absent.so: cannot open")
	assert.ErrorContains(t, err, `"" is not a library's path`)
	assert.ErrorContains(t, err, `"libc.so.6\x00x" is not a library's path`)

	_, err = dl.Open()
	assert.EqualError(t, err, "no library to load")
}
