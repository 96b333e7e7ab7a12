package adapt

import "github.com/gpumr/gpumr/mr"

// Retry returns r with a callback for when it runs out of memory. Relieve frees what it can, and reports whether
// another try is worth making. It is called with no lock held, at most tries times for one request, so a callback that
// always says yes cannot hang the program.
func Retry[P mr.Pointer](
	r mr.MemoryResource[P], tries int, relieve func(*mr.OutOfMemoryError) bool,
) mr.MemoryResource[P] {
	if relieve == nil {
		tries = 0
	}
	return &retrier[P]{passThrough[P]{orMissing(r)}, tries, relieve}
}

type retrier[P mr.Pointer] struct {
	passThrough[P]
	tries   int
	relieve func(*mr.OutOfMemoryError) bool
}

func (r *retrier[P]) Allocate(l mr.Layout, s *mr.Stream) (P, error) {
	for try := 0; ; try++ {
		if p, err := r.MemoryResource.Allocate(l, s); err == nil || !r.relieved(try, err, l) {
			return p, err
		}
	}
}

// Resize leaves it to the move to call back for a block that can move.
func (r *retrier[P]) Resize(c mr.Resizing[P]) error {
	for try := 0; ; try++ {
		err := c.PassTo(r.MemoryResource)
		if !refusedForGood(c, err) || !r.relieved(try, err, mr.Layout{Size: c.Change()}) {
			return err
		}
	}
}

// relieved calls back after a refusal, and reports whether to try again.
func (r *retrier[P]) relieved(try int, err error, l mr.Layout) bool {
	refusal, ok := refusalIn(err, l)
	return ok && try < r.tries && r.relieve(refusal)
}
