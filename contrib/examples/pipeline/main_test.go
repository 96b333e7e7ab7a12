package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestEveryRowReachesTheDeviceThroughACappedPool(t *testing.T) {
	dev, _ := mrtest.Device(t)
	var out strings.Builder
	require.NoError(t, run(t.Context(), dev, &out))
	assert.Equal(t, "8 MiB went through 2 MiB of pinned memory; the sum is 549755289600\n", out.String())
}
