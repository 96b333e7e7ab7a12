package pickle

import (
	"bytes"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/trace/internal/unpack"
)

func decode(t *testing.T, data string) *Doc {
	t.Helper()
	doc, err := Decode(strings.NewReader(data), nil)
	require.NoError(t, err, "%q", data)
	return doc
}

func TestEncodedValuesComeBack(t *testing.T) {
	numbers := []int64{0, 255, 256, indexMask, indexMask + 1, -1, math.MaxInt32 + 1, math.MinInt64, math.MaxInt64}
	long := strings.Repeat("é", 10_000) // longer than the window
	var out bytes.Buffer
	e := NewEncoder(&out)
	refs := make([]Ref, 2*batchLen+1)
	e.Dict(func() {
		e.Field("text").String("overwritten")
		e.Field("text").String(long + "\xff")
		e.Field("yes").Bool(true)
		e.Field("no").Bool(false)
		for _, key := range []string{"pairs", "again"} {
			e.Field(key).List(func(next func()) {
				for i := range refs {
					next()
					e.Shared(&refs[i], func() { e.Pair(int64(i), numbers[i%len(numbers)]) })
				}
			})
		}
	})
	require.NoError(t, e.Close())

	doc := decode(t, out.String())
	field := func(key string) Value { return doc.Get(doc.Root, doc.Key(key)) }
	assert.Equal(t, long+"\uFFFD", doc.Text(field("text")))
	assert.Equal(t, []Value{True, False, None}, []Value{field("yes"), field("no"), field("missing")})
	pairs := doc.Items(field("pairs"))
	require.Len(t, pairs, len(refs))
	assert.Equal(t, pairs, doc.Items(field("again")))
	for i, pair := range pairs {
		n, ok := doc.Int(doc.Items(pair)[1])
		require.True(t, ok && pair.IsList())
		require.Equal(t, numbers[i%len(numbers)], n)
	}
	assert.Equal(t, 3+len(refs), doc.Containers())
	assert.Equal(t, 12+4*len(refs), doc.Size())
}

func TestIntegers(t *testing.T) {
	for data, want := range map[string]int64{
		"M\x34\x12.": 0x1234, "\x8a\x00.": 0, "\x8a\x01\xfe.": -2, "\x8a\x02\xff\x00.": 255,
		"\x8a\x09\xff\xff\xff\xff\xff\xff\xff\xff\x00.": -1,
	} {
		doc := decode(t, data)
		n, ok := doc.Int(doc.Root)
		assert.True(t, ok)
		assert.Equal(t, want, n)
	}
	for _, data := range []string{"\x8a\x0912345678\x01.", "G12345678.", "N."} {
		doc := decode(t, data)
		_, ok := doc.Int(doc.Root)
		assert.False(t, ok)
		assert.Empty(t, doc.Text(doc.Root))
	}
}

var containerLengths = map[string]int{
	").": 0, "N\x85.": 1, "NNN\x87.": 3, "(NNNNt.": 4, "(NNl.": 2, "(NNd.": 2, "}NNs.": 2, "]NaNa(NNe.": 4,
	"\x80\x05\x9512345678]\x94\x8c\x01aa.": 1,
}

func TestContainers(t *testing.T) {
	for data, want := range containerLengths {
		doc := decode(t, data)
		assert.Len(t, doc.Items(doc.Root), want, "%q", data)
	}
}

func TestMemoHoldsReferences(t *testing.T) {
	// A list is stored while empty, filled after a neighbour has been, and at last put into itself.
	doc := decode(t, "\x80\x02]q\x01Na]r\x02\x00\x00\x00\x88aah\x01a.")
	items := doc.Items(doc.Root)
	require.Len(t, items, 3)
	assert.Equal(t, []Value{True}, doc.Items(items[1]))
	assert.Equal(t, doc.Root, items[2])
}

func TestRefusals(t *testing.T) {
	for want, inputs := range map[error][]string{
		errCutOff: {"", "N", "J12", "\x8a\x05ab", "X\x00\x00\x10\x00abc"},
		errDamaged: {
			".", "NN.", "(N.", "a", "Na", "NNa", "e", "}Na", "}(Nu", "]NNs", "N\x86", "t", "\x94", "h\x00",
			"Nq\x05h\x04", "Nr\xff\xff\xff\x7f", "]NN(\x87e",
		},
		unpack.ErrTooLarge: {"X\xff\xff\xff\x7f", strings.Repeat("(", maxMarks+1), strings.Repeat("]", 1<<20)},
	} {
		for _, data := range inputs {
			_, err := Decode(strings.NewReader(data), nil)
			require.ErrorIs(t, err, want, "%.20q", data)
		}
	}
	_, err := Decode(strings.NewReader("\x80\x06"), nil)
	require.ErrorContains(t, err, "protocol 6")
	for _, callsCode := range []byte("cRbio\x93\x81\x92\x82PQ") {
		_, err := Decode(bytes.NewReader([]byte{'N', callsCode, '.'}), nil)
		require.ErrorContains(t, err, "byte 1: pickle opcode")
	}
}

func FuzzDecode(f *testing.F) {
	for data := range containerLengths {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data string) {
		doc, err := Decode(strings.NewReader(data), nil)
		if err != nil {
			return
		}
		require.LessOrEqual(t, doc.Size(), len(data))
		for i := range doc.Containers() {
			for _, v := range doc.Items(tagList | Value(i)) {
				require.NotEqual(t, unset, v)
				require.LessOrEqual(t, len(doc.Items(v))+len(doc.Text(v)), len(data))
			}
		}
	})
}
