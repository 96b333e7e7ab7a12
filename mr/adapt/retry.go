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
		p, err := r.MemoryResource.Allocate(l, s)
		if err == nil || try >= r.tries {
			return p, err
		}
		if refusal, ok := refusalIn(err, l); !ok || !r.relieve(refusal) {
			return 0, err
		}
	}
}
