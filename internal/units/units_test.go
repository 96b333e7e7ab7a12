package units

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSizesAreFormattedWithThreeFigures(t *testing.T) {
	for size, want := range map[int]string{
		0: "0 B", 1023: "1023 B", KiB: "1 KiB", 1536: "1.50 KiB", 12*MiB + 300*KiB: "12.3 MiB", 500*GiB + 9: "500 GiB",
		-2 * MiB: "-2 MiB",
	} {
		assert.Equal(t, want, Format(size))
	}
}
