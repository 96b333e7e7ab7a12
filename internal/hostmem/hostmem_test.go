package hostmem_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/hostmem"
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
)

func TestMappedMemoryIsAlignedZeroedAndWritable(t *testing.T) {
	const size = 10_000
	addr, err := hostmem.Map(size)
	require.NoError(t, err)
	require.Zero(t, addr%4096)
	bytes := raw.Slice[byte](addr, size)
	require.Equal(t, make([]byte, size), bytes)
	bytes[size-1] = 7
	require.EqualValues(t, 7, raw.Slice[byte](addr+size-1, 1)[0])
	require.NoError(t, hostmem.Unmap(addr, size))
}

func TestErrorsMatchSentinels(t *testing.T) {
	_, err := hostmem.Map(0)
	require.ErrorIs(t, err, driver.ErrInvalidLayout)
	_, err = hostmem.Map(1 << 60)
	require.ErrorIs(t, err, driver.ErrOutOfMemory)
	require.ErrorIs(t, hostmem.Unmap(4097, 4096), driver.ErrInvalidPointer)
}
