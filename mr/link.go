package mr

// A stack is a tree. Most layers have one upstream of their own pointer type, and a junction has several, or one of
// another type. The helpers in abilities.go walk that tree through links, which hide the pointer types.

import "github.com/gpumr/gpumr/mr/driver"

// An Adaptor is a resource built on one other, whose abilities show through it.
type Adaptor[P Pointer] interface {
	// Upstream returns the resource below, or nil if there is none.
	Upstream() MemoryResource[P]
}

// A Junction is a resource built on several others, or on one of another pointer type, whose abilities show through it.
// Figures are summed, commands reach every upstream, and a question about a block goes to the one that it came from.
type Junction interface {
	// Upstreams returns the distinct resources below, the preferred first.
	Upstreams() []Link
	// Source returns the upstream of the live block that holds addr, or the zero Link if there is none.
	Source(addr driver.Addr) Link
}

// A Link is a resource of any pointer type, as a [Junction] names it.
type Link struct {
	layer any // nil in the zero Link
	typed linkType
}

// LinkTo returns a link to r. It makes no Go allocation.
func LinkTo[P Pointer](r MemoryResource[P]) Link { return Link{r, typedLink[P]{}} }

// A linkType does for a layer what needs its pointer type.
type linkType interface {
	upstream(layer any) any
	lookup(layer any, addr driver.Addr) (start driver.Addr, l Layout, found, isFinder bool)
}

type typedLink[P Pointer] struct{}

func (typedLink[P]) upstream(layer any) any {
	if adaptor, ok := layer.(Adaptor[P]); ok {
		return adaptor.Upstream()
	}
	return nil
}

func (typedLink[P]) lookup(layer any, addr driver.Addr) (start driver.Addr, l Layout, found, isFinder bool) {
	finder, ok := layer.(Finder[P])
	if !ok {
		return 0, l, false, false
	}
	block, found := finder.Lookup(P(addr))
	return driver.Addr(block.Ptr), block.Layout, found, true
}

// next returns the upstream of an [Adaptor], or the zero Link.
func (l Link) next() Link { return Link{l.typed.upstream(l.layer), l.typed} }

// walk visits the layers from l downwards, depth first. It goes below a layer only if visit reports true for it.
func (l Link) walk(visit func(Link) bool) {
	for ; l.layer != nil && visit(l); l = l.next() {
		if junction, ok := l.layer.(Junction); ok {
			for _, upstream := range junction.Upstreams() {
				upstream.walk(visit)
			}
			return
		}
	}
}

// follow is walk along the one path that the live block at addr came by.
func (l Link) follow(addr driver.Addr, visit func(Link) bool) {
	for l.layer != nil && visit(l) {
		if junction, ok := l.layer.(Junction); ok {
			l = junction.Source(addr)
		} else {
			l = l.next()
		}
	}
}

// topmost visits the first layer that is a T on each path from l downwards.
func topmost[T any](l Link, visit func(T)) {
	l.walk(func(l Link) bool {
		t, ok := l.layer.(T)
		if ok {
			visit(t)
		}
		return !ok
	})
}

// every visits each layer from l downwards that is a T.
func every[T any](l Link, visit func(T)) {
	l.walk(func(l Link) bool {
		if t, ok := l.layer.(T); ok {
			visit(t)
		}
		return true
	})
}

// As returns the first resource from r downwards that is a T, as [errors.AsType] does for errors. It follows
// [Adaptor]s, and does not look below a [Junction], where no one resource speaks for all blocks.
func As[T any, P Pointer](r MemoryResource[P]) (t T, ok bool) {
	for l := LinkTo(r); l.layer != nil && !ok; l = l.next() {
		t, ok = l.layer.(T)
	}
	return t, ok
}
