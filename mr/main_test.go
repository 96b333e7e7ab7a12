package mr_test

import (
	"testing"

	"github.com/gpumr/gpumr/internal/testgpu"
)

func TestMain(m *testing.M) { testgpu.Main(m) }
