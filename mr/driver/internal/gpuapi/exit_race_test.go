//go:build race && linux

package gpuapi

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRaceBuildExitsCleanlyAfterLoadingRealHIP(t *testing.T) {
	hip := installed(t, "GPUMR_TEST_HIP_REAL")
	found := buildProbe(t, true)(t, HIP, hip, nil)
	assert.True(t, found.NoDevice, found.Error)
}
