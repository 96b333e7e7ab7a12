package bytesize

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSizesAreParsedExactly(t *testing.T) {
	for text, want := range map[string]int{
		"4GiB": 4 << 30, "2TiB": 2 << 40, "1.5GiB": 3 << 29, "0": 0, " 12 mib ": 12 << 20, "40G": 40 << 30, "2GB": 2e9,
		"9223372036854775807": 1<<63 - 1,
	} {
		got, err := Parse(text)
		assert.NoError(t, err)
		assert.Equal(t, want, got, text)
	}
}

func TestBadSizesAreQuoted(t *testing.T) {
	for _, text := range []string{
		strings.Repeat("9", 400), "9000000TiB", "9223372036854775808", "-1", "NaN", "4 potatoes", "",
		"0.1", "1e3", "1,5GiB",
	} {
		_, err := Parse(text)
		assert.ErrorContains(t, err, strconv.Quote(text))
	}
}
