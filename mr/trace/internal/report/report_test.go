package report

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"encoding/json"
	"io"
	"math"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func written(t *testing.T, data *Data) string {
	var page strings.Builder
	require.NoError(t, Write(&page, data))
	return page.String()
}

func TestTextCannotAddMarkup(t *testing.T) {
	const hostile = `</title></script><!--<script>alert(1)</script>{{script}}`
	plain := written(t, &Data{})
	page := written(t, &Data{Name: hostile, Labels: []string{hostile}, Frames: []Frame{{Function: hostile}}})
	assert.Contains(t, page, "alert(1)")
	assert.Equal(t, strings.Count(plain, "<"), strings.Count(page, "<"))
}

func TestThePolicyAllowsOnlyThePagesOwnStyleAndScript(t *testing.T) {
	page := written(t, &Data{})
	between := func(open, end string) string {
		match := regexp.MustCompile("(?s)" + open + "(.+?)" + end).FindStringSubmatch(page)
		require.NotNil(t, match, open)
		return match[1]
	}
	policy := strings.Split(between(`"Content-Security-Policy" content="`, `"`), "; ")
	assert.Equal(t, "default-src 'none'", policy[0])
	assert.Contains(t, policy, "style-src "+hash(between("<style>", "</style>")))
	assert.Contains(t, policy, "script-src "+hash(between(`<script type="module">`, "</script>")))
	assert.NotRegexp(t, `https?:|\{\{`, page)
}

func TestAColumnHoldsDifferences(t *testing.T) {
	var column Column
	for _, n := range []int64{5, 5, 1 << 50, 0} {
		column.Append(n)
	}
	encoded, err := json.Marshal(&column)
	require.NoError(t, err)
	var decoded struct {
		Length int
		Packed []byte
	}
	require.NoError(t, json.Unmarshal(encoded, &decoded))
	zip, err := gzip.NewReader(bytes.NewReader(decoded.Packed))
	require.NoError(t, err)
	got, err := io.ReadAll(zip)
	require.NoError(t, err)

	var want []byte
	for _, delta := range []int64{5, 0, 1<<50 - 5, -1 << 50} {
		want = binary.AppendVarint(want, delta)
	}
	assert.Equal(t, want, got)
	assert.Equal(t, 4, decoded.Length)
}

func TestNothingIsWrittenForAFigureThatIsNoNumber(t *testing.T) {
	var page bytes.Buffer
	require.ErrorContains(t, Write(&page, &Data{Allocators: []Allocator{{NsPerOp: math.NaN()}}}), "NaN")
	assert.Zero(t, page.Len())
}
