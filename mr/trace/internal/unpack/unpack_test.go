package unpack

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLimitsAndCuts(t *testing.T) {
	const size = 1 << 20
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := w.Write(make([]byte, size))
	require.NoError(t, err)
	require.NoError(t, w.Close())

	for _, c := range []struct {
		limits Limits
		cut    int
		want   error
	}{
		{Limits{Bytes: size, AnyRatio: size, Filler: size}, 0, nil},
		{Limits{Bytes: size, AnyRatio: size, Filler: size}, 4, nil},
		{Limits{Bytes: size - 1, AnyRatio: size, Filler: size}, 0, ErrTooLarge},
		{Limits{Bytes: size, AnyRatio: size / 2, Filler: size}, 0, ErrTooLarge},
		{Limits{Bytes: size, AnyRatio: size, Filler: size - 1}, 0, ErrTooLarge},
	} {
		var progress int64
		stored := packed.Bytes()[:packed.Len()-c.cut]
		in, err := Open(t.Context(), bytes.NewReader(stored), c.limits, func(n int64) { progress = n })
		require.NoError(t, err)
		for range 2 { // an error stays
			_, err = io.ReadAll(in)
			require.ErrorIs(t, err, c.want)
		}
		assert.Equal(t, c.cut > 0, in.CutOff)
		assert.EqualValues(t, len(stored), progress)
	}
}

func TestPlainTextIsDecodedAtAnySize(t *testing.T) {
	in, err := Open(t.Context(), strings.NewReader("\xff\xfeh\x00i\x00"), Limits{Bytes: 6, Filler: 6}, nil)
	require.NoError(t, err)
	in.AsText()
	text, err := io.ReadAll(in)
	require.NoError(t, err)
	assert.Equal(t, "hi", string(text))
}

func TestOpenFails(t *testing.T) {
	_, err := Open(t.Context(), strings.NewReader("\x1f\x8bnot gzip at all"), Limits{}, nil)
	require.ErrorIs(t, err, gzip.ErrHeader)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = Open(ctx, strings.NewReader("text"), Limits{}, nil)
	require.ErrorIs(t, err, context.Canceled)
}
