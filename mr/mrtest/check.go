package mrtest

import (
	"testing"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

// Options are the options of [Check]. The zero value suits a pool, on a simulator.
type Options struct {
	// Device is where to run. Nil means a new simulator for each rule, which alone detects every race.
	Device *mr.Device
	// Sim configures that simulator. It has at least two devices.
	Sim sim.Config
	// Hold keeps a stream of a device that is not simulated busy until release is called, which happens once.
	// Without it, the rules about queued work are tested only with work that soon completes.
	Hold func(s *mr.Stream) (release func())

	// MaxSize and MaxAlign are the most that the resource serves in one block, if that is under 256 KiB or 64 KiB.
	MaxSize, MaxAlign int
	// FixedSize says that the resource serves blocks of exactly MaxSize only.
	FixedSize bool
	// Traits say how else the resource differs from a pool.
	Traits Trait
}

// Check tests a resource against each rule of the contract of [mr.MemoryResource], in a subtest named for the rule.
//
// For each rule it calls base, such as device.New, and gives the result to build, which returns the resource to test.
// If build is nil, base itself is tested. A resource that needs no upstream finds its device with [mr.DeviceOf].
// For the rule about owners it also builds the resource over an arena and over a scope, and ends those under its
// buffers. Check closes each layer that is an [io.Closer] along the chain of upstreams; build closes any other with
// t.Cleanup.
//
// The resource needs room for 16 blocks and 4 MiB at a time. An [Arena] needs 8 MiB.
func Check[P mr.Pointer](
	t *testing.T,
	base func(*mr.Device) mr.MemoryResource[P],
	build func(t testing.TB, upstream mr.MemoryResource[P]) mr.MemoryResource[P],
	opts Options,
) {
	t.Helper()
	for _, r := range rules[P]() {
		t.Run(r.name, func(t *testing.T) {
			t.Helper()
			r.run(t, subject[P]{base, build, opts, patience, grace})
		})
	}
}

// A rule is one rule of the contract. Each of its parts gets a resource of its own.
type rule[P mr.Pointer] struct {
	name  string
	parts []func(*trial[P])
}

func rules[P mr.Pointer]() []rule[P] {
	of := func(name string, parts ...func(*trial[P])) rule[P] { return rule[P]{name, parts} }
	return []rule[P]{
		of("1 stream order", liveBlocksAreApart[P], reuseFollowsEarlierWork[P], freeOnAnotherStream[P]),
		of("2 the CPU is on no stream", hostMemoryWaitsForCompletion[P]),
		of("3 Allocate never waits", allocateNeverWaits[P]),
		of("4 any goroutine", anyGoroutine[P], anotherDevice[P]),
		of("5 layouts", emptyBlocks[P], badLayouts[P], alignments[P]),
		of("6 failure loses nothing", refusalsLoseNothing[P], faultsLoseNothing[P], badFrees[P]),
		of("7 ownership", freeOnClosedStream[P], closeUnderLiveBlock[P]),
		of("8 abilities pass through", abilitiesPassThrough[P]),
		of("9 user code runs outside locks", upstreamMayCallBack[P]),
		of("10 graph capture", captureHoldsMemory[P]),
		of("11 owners end buffers", endsWithArena[P], endsWithScope[P]),
		of("12 resizing", resizesInPlace[P], roomIsHonoured[P]),
	}
}

func (r rule[P]) run(t testing.TB, s subject[P]) {
	t.Helper()
	for _, part := range r.parts {
		newTrial(t, r.name, s).run(part)
	}
}
