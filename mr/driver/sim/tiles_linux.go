package sim

import (
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpumr/gpumr/mr/driver/sim/internal/sparse"
)

const (
	tileSize = 1 << 20
	maxTiles = 256
)

// tiles fill pinned memory without making it real. A tile is a MiB of one pattern, in a file that is mapped over the
// memory as often as needed. The mappings are private, so a later store copies only the page that it touches.
type tiles struct {
	mu      sync.Mutex
	file    *os.File // nil until first use
	offsets map[sparse.Pattern]int64
}

// fill repeats a pattern over memory that the simulator has mapped. What no tile can cover is written.
func (t *tiles) fill(pattern sparse.Pattern, dst []byte) {
	head := int(-uintptr(unsafe.Pointer(unsafe.SliceData(dst))) % uintptr(os.Getpagesize()))
	if len(dst) >= head+tileSize {
		pattern.Fill(dst[:head])
		pattern, dst = pattern.From(head), dst[head:]
		for len(dst) >= tileSize && t.cover(pattern, dst) {
			dst = dst[tileSize:]
		}
	}
	pattern.Fill(dst)
}

// cover maps a tile over the start of dst, and reports whether it could.
func (t *tiles) cover(pattern sparse.Pattern, dst []byte) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, exists := t.offsets[pattern]; !exists && !t.add(pattern) {
		return false
	}
	_, err := unix.MmapPtr(int(t.file.Fd()), t.offsets[pattern], unsafe.Pointer(&dst[0]), tileSize,
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_FIXED)
	return err == nil
}

func (t *tiles) add(pattern sparse.Pattern) bool {
	if t.file == nil {
		fd, err := unix.MemfdCreate("sim-tiles", unix.MFD_CLOEXEC)
		if err != nil {
			return false
		}
		t.file, t.offsets = os.NewFile(uintptr(fd), "sim-tiles"), map[sparse.Pattern]int64{}
	}
	if len(t.offsets) == maxTiles {
		return false
	}
	tile, offset := make([]byte, tileSize), int64(len(t.offsets))*tileSize
	pattern.Fill(tile)
	if _, err := t.file.WriteAt(tile, offset); err != nil {
		return false
	}
	t.offsets[pattern] = offset
	return true
}

// forget closes the file, which lasts for as long as it is mapped.
func (t *tiles) forget() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.file != nil {
		_ = t.file.Close() // nothing is lost with it
		t.file, t.offsets = nil, nil
	}
}
