package pool

// A live block's tag holds its alignment, so that one comparison in the fast path refuses a wrong layout.
// A flag in the tag fails that comparison too, and so sends the free to the slow path.

import (
	"math/bits"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	tagLarge    blocks.Tag = 1 << 8  // the low bits are the alignment's logarithm, not the alignment
	tagRecorded blocks.Tag = 1 << 9  // the block has a record; see records.go
	tagStale    blocks.Tag = 1 << 10 // of a held block: it has no memory of its own yet, or no longer
	tagShrunk   blocks.Tag = 1 << 11 // queued work may use its rounding, which the CPU must therefore not be given
)

// smallTag is tagOf for alignments up to the default, which has tag 0 however it is spelt.
func smallTag(align int) blocks.Tag { return blocks.Tag(uint8(align)) }

func tagOf(align int) blocks.Tag {
	if align <= mr.DefaultAlign {
		return smallTag(align)
	}
	return tagLarge | blocks.Tag(bits.TrailingZeros(uint(align)))
}

func layoutOf(b *blocks.Block) mr.Layout {
	align := int(uint8(b.Tag))
	if b.Tag&tagLarge != 0 {
		align = 1 << align
	}
	return mr.Layout{Size: b.Want, Align: align}
}
