package ipc

import (
	"encoding/binary"
	"encoding/hex"
	"hash/crc32"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func sample(t testing.TB) []byte {
	text, err := os.ReadFile("testdata/handle-v1.hex")
	require.NoError(t, err)
	data, err := hex.DecodeString(strings.Join(strings.Fields(string(text)), ""))
	require.NoError(t, err)
	return data
}

func TestVersion1StaysAsItIs(t *testing.T) {
	want := newHandle("cuda", 4096)
	want.wire.Flags, want.wire.Span, want.wire.Offset = hasEvent, 2<<20, 8192
	for i := range 64 {
		want.wire.Offer[i%16], want.wire.Chunk[i], want.wire.Event[i] = byte(0xa0+i%16), byte(i), byte(0x40+i)
	}
	var got Handle
	require.NoError(t, got.UnmarshalBinary(sample(t)))
	assert.Equal(t, want, got)
	data, err := want.MarshalBinary()
	require.NoError(t, err)
	assert.Equal(t, sample(t), data)
}

func TestADamagedHandleIsRefused(t *testing.T) {
	good := sample(t)
	var h Handle
	require.NoError(t, h.UnmarshalBinary(good))
	before := h
	for i := range good {
		require.ErrorIs(t, h.UnmarshalBinary(good[:i]), ErrBadHandle, "cut to %d bytes", i)
		for bit := range 8 {
			flipped := slices.Clone(good)
			flipped[i] ^= 1 << bit
			require.ErrorIs(t, h.UnmarshalBinary(flipped), ErrBadHandle, "byte %d, bit %d", i, bit)
		}
	}
	assert.ErrorContains(t, h.UnmarshalBinary(append(slices.Clone(good), 0)), "197 bytes, not 196")

	// These have the right checksum.
	for at, cause := range map[int]string{
		4: "version 129", 6: "unknown flags", 47: "no block", 55: "no block", 59: "no block",
	} {
		edited := slices.Clone(good[:wireSize])
		edited[at] |= 0x80
		edited = binary.LittleEndian.AppendUint32(edited, crc32.ChecksumIEEE(edited))
		assert.ErrorContains(t, h.UnmarshalBinary(edited), cause)
	}
	assert.Equal(t, before, h)

	_, err := Handle{}.MarshalBinary()
	assert.ErrorIs(t, err, ErrBadHandle)
}

func FuzzHandle(f *testing.F) {
	f.Add(sample(f)[:wireSize])
	f.Fuzz(func(t *testing.T, body []byte) {
		data := binary.LittleEndian.AppendUint32(slices.Clone(body), crc32.ChecksumIEEE(body))
		var h Handle
		if err := h.UnmarshalBinary(data); err != nil {
			require.ErrorIs(t, err, ErrBadHandle)
			return
		}
		again, err := h.MarshalBinary()
		require.NoError(t, err)
		require.Equal(t, data, again)
	})
}
