package ipc

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/ipc/internal/lease"
)

// ErrBadHandle matches the error for a handle that is empty, damaged or of an unknown version.
var ErrBadHandle = errors.New("bad IPC handle")

// A Handle names an exported block to another process on the same machine. Send it by any means, in its binary form.
type Handle struct{ wire wire }

// wire is the binary form, in little-endian order, less the checksum that follows it. docs/sharing.md describes it.
type wire struct {
	Magic   [4]byte
	Version uint16
	Flags   uint16
	Backend [16]byte
	Offer   lease.ID
	Span    uint64 // the size of the chunk, or of the run of pages
	Offset  uint64 // of the block in it
	Size    uint64
	Chunk   driver.Token
	Event   driver.Token
}

const (
	magic   = "GMRH"
	version = 1

	wireSize   = 192
	handleSize = wireSize + crc32.Size
)

// The flags.
const (
	paged    = 1 << iota // the block lies in pages, which come with the lease, and Chunk is unused
	hasEvent             // the block is ready once Event is done
)

func newHandle(backend string, size int) Handle {
	w := wire{Magic: [4]byte([]byte(magic)), Version: version, Size: uint64(size)}
	copy(w.Backend[:], backend)
	return Handle{w}
}

// MarshalBinary returns the handle as bytes.
func (h Handle) MarshalBinary() ([]byte, error) {
	if err := h.check(); err != nil {
		return nil, err
	}
	data, err := binary.Append(make([]byte, 0, handleSize), binary.LittleEndian, h.wire)
	return binary.LittleEndian.AppendUint32(data, crc32.ChecksumIEEE(data)), err
}

// UnmarshalBinary reads what MarshalBinary wrote. After an error the handle is as it was.
func (h *Handle) UnmarshalBinary(data []byte) error {
	// The version comes first, since a later one may have another length.
	rest, ours := bytes.CutPrefix(data, []byte(magic))
	if !ours || len(rest) < 2 {
		return fmt.Errorf("%w: it does not begin with %q and a version", ErrBadHandle, magic)
	}
	if v := binary.LittleEndian.Uint16(rest); v != version {
		return fmt.Errorf("%w: it is of version %d, and this program reads version %d", ErrBadHandle, v, version)
	}
	if len(data) != handleSize {
		return fmt.Errorf("%w: it has %d bytes, not %d", ErrBadHandle, len(data), handleSize)
	}
	if crc32.ChecksumIEEE(data[:wireSize]) != binary.LittleEndian.Uint32(data[wireSize:]) {
		return fmt.Errorf("%w: its checksum is wrong", ErrBadHandle)
	}
	var read Handle
	_, err := binary.Decode(data, binary.LittleEndian, &read.wire)
	if err = errors.Join(err, read.check()); err == nil {
		*h = read
	}
	return err
}

func (h Handle) check() error {
	switch w := h.wire; {
	case w == wire{}:
		return fmt.Errorf("%w: it is empty", ErrBadHandle)
	case w.Flags&^(paged|hasEvent) != 0:
		return fmt.Errorf("%w: it has unknown flags %#x", ErrBadHandle, w.Flags)
	case w.Size == 0 || w.Span > math.MaxInt || w.Size > w.Span || w.Offset > w.Span-w.Size:
		return fmt.Errorf("%w: %d bytes at offset %d are no block in %d", ErrBadHandle, w.Size, w.Offset, w.Span)
	}
	return nil
}
