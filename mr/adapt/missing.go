package adapt

import "github.com/gpumr/gpumr/mr"

// orMissing returns r, or in place of nil a resource whose every call says what is wrong.
func orMissing[P mr.Pointer](r mr.MemoryResource[P]) mr.MemoryResource[P] {
	if r == nil {
		return unusable[P]{errNoUpstream}
	}
	return r
}
