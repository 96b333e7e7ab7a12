package mrtest

// The rule about resizing. A resource that knows nothing of it keeps the rule, since mr.Resize then refuses.

import (
	"errors"
	"fmt"

	"github.com/gpumr/gpumr/mr"
)

// tryResize resizes a block on the first stream and fills what it gains, or reports that it would have to move.
func (c *trial[P]) tryResize(b *block[P], size int) (resized bool) {
	c.t.Helper()
	err := mr.Resize(c.r, b.ptr, b.Layout, size, c.a)
	if errors.Is(err, mr.ErrUnsupported) {
		return false
	}
	c.must(err, fmt.Sprintf("resizing the %v to %d", b, size))
	if size > b.Size {
		gained := block[P]{b.ptr + P(b.Size), mr.Layout{Size: size - b.Size}, b.value}
		c.must(c.fill(gained, c.a), "filling what a block has gained")
	}
	b.Size = size
	if got, found := mr.Lookup(c.r, b.ptr); !found || !got.Layout.Matches(b.Layout) {
		c.failf("Lookup of a resized block gave %+v, and not %+v", got.Layout, b.Layout)
	}
	return true
}

func resizesInPlace[P mr.Pointer](c *trial[P]) {
	x := c.take(c.layout(1000, 0), c.a, 0xAA)
	c.tryResize(&x, c.layout(5000, 0).Size)
	neighbour := c.take(c.layout(1000, 0), c.a, 0xBB)
	c.tryResize(&x, c.layout(9000, 0).Size)
	c.tryResize(&x, c.layout(300, 0).Size)
	c.finish(x, neighbour, c.take(c.layout(1000, 0), c.a, 0xCC))
}

func roomIsHonoured[P mr.Pointer](c *trial[P]) {
	l := c.layout(1000, 0)
	l.Room = c.large().Size
	x, err := c.tryTake(l, c.a, 0xAA)
	if errors.Is(err, mr.ErrUnsupported) {
		return
	}
	c.must(err, fmt.Sprintf("allocating and filling %+v", l))
	neighbour := c.take(c.layout(1000, 0), c.a, 0xBB)
	if c.tryResize(&x, x.Size) && (!c.tryResize(&x, l.Room) || !c.tryResize(&x, l.Size)) {
		c.failf("a block with room for %d bytes would have to move", l.Room)
	}
	c.finish(x, neighbour)
}
