package lifetime

// This file describes a layer of a stack, and derives from the layers below it what its blocks may do.

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpumr/gpumr/mr"
)

// A role says how a layer gets the memory that it hands out.
type role int

const (
	adaptorRole role = iota // It passes each request on.
	baseRole                // It calls the driver for each block.
	poolRole
	privateRole
	arenaRole
	scopeRole
)

// A layer is one resource of a stack, with what the model knows of it.
type layer struct {
	resource
	number int
	name   string
	role   role
	below  []*layer // Fallback and Route have two layers below them.
	fresh  content  // This is what a new block holds.

	boundsSize   bool // It refuses large requests with mr.ErrInvalidLayout.
	unexportable bool // Its memory cannot be shared with another process.
	poisons      bool // Its free overwrites the block.
	hidesResize  bool // It is no mr.Resizer.
	closed       bool // The end of a scope or of an arena's chunk may have closed it.

	// Each of these is nil unless the layer has the ability.
	grow       func() *layer                          // It puts a random layer on top of this one.
	end        func(s *mr.Stream) error               // It resets an arena or ends a scope.
	checkpoint func() (restorer, error)               // It records the live blocks of a private pool.
	useOn      func(addr uintptr, s *mr.Stream) error // It declares a further stream for a bare block.
	finish     func() error                           // It closes the layer, or checks that it counts nothing.

	sleeper  sleeper  // It is nil unless the layer is backed by pages.
	stream   *stream  // This is a scope's stream.
	restorer restorer // This belongs to a private pool's latest checkpoint.
}

// A restorer restores a checkpoint, and returns the blocks that it has created.
type restorer func(s *mr.Stream) ([]block, error)

type block struct {
	addr   uintptr
	layout mr.Layout
}

func (l *layer) String() string { return fmt.Sprintf("%s#%d", l.name, l.number) }

func (l *layer) describe() string {
	if len(l.below) == 0 {
		return l.String()
	}
	var names []string
	for _, lower := range l.below {
		names = append(names, lower.String())
	}
	return fmt.Sprintf("%v over %s", l, strings.Join(names, " and "))
}

// paths returns each way that a request can take from l to the bottom of the stack.
func (l *layer) paths() (paths [][]*layer) {
	if len(l.below) == 0 {
		return [][]*layer{{l}}
	}
	for _, lower := range l.below {
		for _, path := range lower.paths() {
			paths = append(paths, append([]*layer{l}, path...))
		}
	}
	return paths
}

// reaches reports whether l or any layer below it matches.
func (l *layer) reaches(matches func(*layer) bool) bool {
	return matches(l) || slices.ContainsFunc(l.below, func(lower *layer) bool { return lower.reaches(matches) })
}

func (l *layer) restsOn(lower *layer) bool {
	return l.reaches(func(other *layer) bool { return other == lower })
}

// liesIn reports whether every block of l comes from lower.
func (l *layer) liesIn(lower *layer) bool {
	return !slices.ContainsFunc(l.paths(), func(path []*layer) bool { return !slices.Contains(path, lower) })
}

// pages reports whether l must serve growable buffers: it reaches a paged pool through adaptors and scopes alone.
func (l *layer) pages() bool {
	passesOn := (l.role == adaptorRole || l.role == scopeRole) && !l.hidesResize
	cannot := func(lower *layer) bool { return !lower.pages() }
	return l.sleeper != nil || passesOn && !slices.ContainsFunc(l.below, cannot)
}

func (l *layer) mayBeClosed() bool { return l.reaches(func(other *layer) bool { return other.closed }) }

func (l *layer) isPool() bool { return l.role == poolRole || l.role == privateRole }

// isPooled reports whether every block of l lies in a pool, which can put off the free of an exported bare block.
func (l *layer) isPooled() bool {
	lacksPool := func(path []*layer) bool { return !slices.ContainsFunc(path, (*layer).isPool) }
	return !slices.ContainsFunc(l.paths(), lacksPool)
}

// servesCaptures reports whether a request can reach a private pool through adaptors and scopes alone.
func (l *layer) servesCaptures() bool {
	passesOn := l.role == adaptorRole || l.role == scopeRole
	return l.role == privateRole || passesOn && slices.ContainsFunc(l.below, (*layer).servesCaptures)
}

// refusals returns the errors with which l may refuse a valid request.
func (l *layer) refusals() []error {
	permitted := []error{mr.ErrOutOfMemory}
	if l.mayBeClosed() {
		permitted = append(permitted, mr.ErrClosed)
	}
	if l.reaches(func(other *layer) bool { return other.boundsSize }) {
		permitted = append(permitted, mr.ErrInvalidLayout)
	}
	return permitted
}

// A fate says what becomes of a block when a layer is reset, ended or restored.
type fate int

const (
	survives fate = iota
	ends
	either // It depends on the path that the request took, or the rules allow both.
)

// fateOf returns what becomes of a buffer or a bare block of l when the blocks of ending end.
func (l *layer) fateOf(bare bool, ending *layer) fate {
	var fates []fate
	for _, path := range l.paths() {
		switch i := slices.Index(path, ending); {
		case i < 0:
			fates = append(fates, survives)
		case bare:
			fates = append(fates, fateOfBareBlock(path[:i], ending))
		default:
			fates = append(fates, ends)
		}
	}
	if len(slices.Compact(fates)) > 1 {
		return either
	}
	return fates[0]
}

// fateOfBareBlock is fateOf for a bare block that came through the layers above ending.
func fateOfBareBlock(above []*layer, ending *layer) fate {
	if ending.role == privateRole && len(above) > 0 { // A restore may be refused after it has ended the block.
		return either
	}
	return ends
}
