package trace

import "github.com/gpumr/gpumr/internal/spans"

// An addressSet keeps addresses below 2^63 as maximal ranges. The zero value is empty.
type addressSet struct{ ranges spans.Set }

func (a *addressSet) add(s span) { a.ranges.Add(int(s.addr), int(s.end())) }

func (a *addressSet) remove(s span) { a.ranges.Delete(int(s.addr), int(s.end())) }

func (a *addressSet) covers(s span) bool {
	around, ok := a.ranges.At(int(s.addr))
	return ok && s.end() <= uint64(around.Hi)
}

// firstFit returns the lowest address at which the set covers size bytes.
func (a *addressSet) firstFit(size int64) (uint64, bool) {
	fit, ok := a.ranges.FirstFit(int(size))
	return uint64(fit.Lo), ok
}
