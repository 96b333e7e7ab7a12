package raw_test

import (
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"

	"github.com/gpumr/gpumr/internal/raw"
)

//go:noinline
func addressOf(p *[32]byte) uintptr { return uintptr(unsafe.Pointer(p)) }

//go:noinline
func copyOut(dst, src *[32]byte) { copy(dst[:], raw.Slice[byte](addressOf(src), 32)) }

func TestAFixedSizeCopyCompiles(t *testing.T) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	src, dst := &[32]byte{0: 1, 31: 2}, new([32]byte)
	pinner.Pin(src)
	copyOut(dst, src)
	assert.Equal(t, src, dst)
}
