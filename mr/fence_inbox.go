package mr

// A queue with many streams cannot ask about each at every sweep, and a held join has nothing to ask. So these sources
// tell the queue instead: a timeline when anyone sees it advance, and a join when it is released.

import (
	"sync"
	"sync/atomic"

	"github.com/gpumr/gpumr/internal/poll"
)

// A fenceSource is a stream's timeline, or a held join.
type fenceSource struct {
	line *timeline
	join *join
}

// A fenceInbox collects the sources that have changed. Its lock is taken under theirs, and none is taken under it.
type fenceInbox struct {
	filled atomic.Bool // sources is not empty; written under mu

	mu      sync.Mutex // guards the fields below
	sources []fenceSource
	arrived chan struct{} // closed by the next post; nil while nobody listens
}

// watch has the source of part, a simple fence or a held join, post itself once: at its next change, or now if part is
// complete or released already.
func (in *fenceInbox) watch(part Fence) {
	var waiting bool
	var watchers *[]*fenceInbox
	if j := part.join; j != nil {
		j.mu.Lock()
		defer j.mu.Unlock()
		waiting, watchers = j.hold != nil, &j.watchers
	} else {
		part.line.mu.Lock()
		defer part.line.mu.Unlock()
		waiting, watchers = !part.passed(), &part.line.watchers
	}
	if waiting {
		*watchers = append(*watchers, in)
	} else {
		in.post(part.source())
	}
}

func (f Fence) source() fenceSource { return fenceSource{f.line, f.join} }

// announce posts the source to its watchers, and forgets them. The caller holds the source's lock.
func (source fenceSource) announce(watchers *[]*fenceInbox) {
	for _, in := range *watchers {
		in.post(source)
	}
	clear(*watchers)
	*watchers = (*watchers)[:0]
}

func (in *fenceInbox) post(source fenceSource) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.sources = append(in.sources, source)
	in.filled.Store(true)
	broadcast(&in.arrived)
}

// take returns what has been posted. The inbox goes on in the array of spare, which is empty.
func (in *fenceInbox) take(spare []fenceSource) (posted []fenceSource) {
	in.mu.Lock()
	defer in.mu.Unlock()
	posted, in.sources = in.sources, spare
	in.filled.Store(false)
	return posted
}

// signal returns a channel that is closed once the inbox is not empty.
func (in *fenceInbox) signal() poll.Signal {
	in.mu.Lock()
	defer in.mu.Unlock()
	signal := listen(&in.arrived)
	if len(in.sources) > 0 {
		broadcast(&in.arrived)
	}
	return signal
}

// listen returns the channel that the next broadcast on c closes. The callers of both hold one lock.
func listen(c *chan struct{}) poll.Signal {
	if *c == nil {
		*c = make(chan struct{})
	}
	return *c
}

func broadcast(c *chan struct{}) {
	if *c != nil {
		close(*c)
		*c = nil
	}
}
