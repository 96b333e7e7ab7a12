package mrtest

// The rule about owners. Its trials build the resource over an arena or a scope, and not straight over the base.

import (
	"errors"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/pool"
)

func endsWithArena[P mr.Pointer](c *trial[P]) {
	base := c.upstream.base
	size := 4 << 20 // enough for a pool's first chunk; larger requests go past the arena, to the base
	if c.Device != nil {
		size = 1 << 20 // a given device is asked for little
	}
	arena, err := pool.NewArena(base, size)
	c.must(err, "making an arena")
	defer arena.Close()
	inArena := func(p P) bool {
		_, found := arena.Lookup(p)
		return found
	}
	c.endsWithOwner(adapt.Fallback(arena, base), inArena, func() error { return arena.Reset(c.a) })
}

func endsWithScope[P mr.Pointer](c *trial[P]) {
	scope := adapt.NewScope(c.upstream.base, c.a)
	c.endsWithOwner(scope, func(P) bool { return true }, func() error {
		_, err := scope.End()
		return err
	})
}

// endsWithOwner builds a second resource over an owner, and ends a buffer of it that a held stream has yet to write.
func (c *trial[P]) endsWithOwner(owner mr.MemoryResource[P], owns func(P) bool, end func() error) {
	c.t.Helper()
	if c.build == nil {
		return
	}
	below := &spy[P]{base: owner}
	top, l := c.build(c.t, below), c.layout(1000, 0)
	var buffers [2]*mr.Buffer[byte, P]
	for i := range buffers {
		var err error
		buffers[i], err = mr.Make[byte](top, l.Size, c.a)
		c.must(err, "making a buffer over an owner")
	}
	old := block[P]{buffers[0].Ptr(), l, 0xAA}
	// A resource that hands out parts of a block can end its buffers only if it is an owner itself.
	_, isOwner := top.(mr.Owner)
	mustEnd := below.used() && owns(old.ptr) && (below.allocations.Load() >= 2 || isOwner)

	c.must(errors.Join(c.b.WaitStream(c.a), buffers[0].UseOn(c.b)), "using a buffer on a second stream")
	c.hold(c.b)
	c.must(c.fill(old, c.b), "filling a buffer")
	join := c.startBlocking(end, "ending the owner's blocks")
	heir := block[P]{Layout: mr.Layout{Size: largestSize}, value: 0xBB}
	var err error
	if heir.ptr, err = owner.Allocate(heir.Layout, c.a); err == nil { // it may be refused
		c.must(c.fill(heir, c.a), "filling the next owner's block")
	}
	join()
	c.sync(c.a, c.b)
	for _, b := range buffers { // first, since damage shows only if the two fills happen to run in the wrong order
		if mustEnd {
			c.wantError(b.UseOn(c.a), mr.ErrClosed, "using a buffer that its owner has ended")
		}
	}
	if err == nil {
		c.must(c.verify(heir), "the next owner's block was damaged")
		c.must(owner.Deallocate(heir.ptr, heir.Layout, nil), "freeing the next owner's block")
	}
	for _, b := range buffers {
		c.must(b.Free(), "freeing a buffer after its owner's end")
	}
	c.must(c.close(top, below), "Close after the owner's end")
}
