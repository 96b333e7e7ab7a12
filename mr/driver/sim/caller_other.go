//go:build !linux

package sim

import (
	"runtime"
	"strings"
)

// goroutineID stands in for a thread's id, which Go does not offer: inside Do, the two go together.
func goroutineID() string {
	var header [32]byte // "goroutine 123 [running]:"
	id, _, _ := strings.Cut(string(header[:runtime.Stack(header[:], false)]), "[")
	return id
}
