package mr

// Properties say how a resource behaves, where the layers above it must know. They do not change once it is made.
type Properties struct {
	// FreeWaits says what Deallocate may wait for.
	FreeWaits FreeWait
	// ResizeWaits says that [Resize] may wait for the work on the block and on the stream that it is given.
	ResizeWaits bool
	// ReusesInStreamOrder says that a stream may be given a block that its earlier work still uses. Even if the CPU can
	// touch the memory, only queued work may then touch a new block.
	ReusesInStreamOrder bool
	// Fills says that Allocate queues work that writes the new block, such as a clear.
	Fills bool
	// ServesGraphs says that the resource allocates on a capturing stream. It then keeps blocks for graphs itself, and
	// is given the free of a buffer that an open graph uses at once, on a stream whose fence is [Fence.Held].
	ServesGraphs bool
	// Ending says whether the resource is an [Owner], or is built on one.
	Ending Ending
}

// Owned reports whether an [Owner] may end the resource's blocks.
func (p Properties) Owned() bool { return p.Ending != EndsAtFree }

// An Ending says what ends a resource's blocks. Each value includes those before it.
type Ending uint8

// What ends a block.
const (
	EndsAtFree    Ending = iota // only its free
	EndsOnRequest               // an owner may too, as a private pool's restore does
	EndsWithOwner               // an owner will in any case, as an arena does, so dropping a buffer is no leak
)

// A FreeWait says what a resource's Deallocate may wait for. Each value includes those before it.
type FreeWait uint8

// What a free may wait for.
const (
	WaitsForNothing FreeWait = iota // as in a pool
	WaitsForStream                  // for the stream that it is given, as in a base resource
	WaitsForDevice                  // for every stream of the device, even in host order; see [driver.Info.FreeWaits]
)

// A PropertyReporter is a resource that behaves otherwise than its upstream. It answers for all below it too.
type PropertyReporter interface{ Properties() Properties }

// PropertiesOf returns the properties of the first layer of r that reports any. At a [Junction], what holds for one
// upstream holds for the whole. If no layer reports any, the resource is taken to be like a base resource.
func PropertiesOf[P Pointer](r MemoryResource[P]) Properties {
	if reporter, ok := r.(PropertyReporter); ok { // every buffer asks, and a pool answers at once
		return reporter.Properties()
	}
	return LinkTo(r).properties()
}

func (top Link) properties() (all Properties) {
	for l := top; l.layer != nil; l = l.next() {
		switch layer := l.layer.(type) {
		case PropertyReporter:
			return layer.Properties()
		case Junction:
			for _, upstream := range layer.Upstreams() {
				one := upstream.properties()
				all.FreeWaits = max(all.FreeWaits, one.FreeWaits)
				all.ReusesInStreamOrder = all.ReusesInStreamOrder || one.ReusesInStreamOrder
				all.Fills, all.ServesGraphs = all.Fills || one.Fills, all.ServesGraphs || one.ServesGraphs
				all.ResizeWaits = all.ResizeWaits || one.ResizeWaits
				all.Ending = max(all.Ending, one.Ending)
			}
			return all
		}
	}
	if top.device().Info().FreeWaits {
		return Properties{FreeWaits: WaitsForDevice}
	}
	return Properties{FreeWaits: WaitsForStream}
}
