package pool_test

import (
	"testing"

	"github.com/gpumr/gpumr/internal/testkit/testgpu"
)

func TestMain(m *testing.M) { testgpu.Main(m) }
