//go:build !darwin

package metal_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
)

func TestRegisteredBackEndFindsNoDeviceOffMacOS(t *testing.T) {
	backend, ok := driver.Lookup("metal")
	require.True(t, ok)
	prober := backend.(driver.Prober)
	for _, err := range []error{errorOf(backend.Count()), errorOf(backend.Open(0)), errorOf(prober.Active(0))} {
		assert.ErrorIs(t, err, driver.ErrNoDevice)
		assert.ErrorContains(t, err, "needs macOS")
	}
	assert.False(t, prober.Pinned(4096))
}
