package testgpu

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"
)

// Main runs a package's tests, and fails them if they leave a goroutine of this module behind.
func Main(m *testing.M) {
	const patience = time.Minute
	status := m.Run()
	for start := time.Now(); status == 0 && len(otherGoroutines()) > 0; time.Sleep(time.Millisecond) {
		if time.Since(start) > patience {
			fmt.Fprintf(os.Stderr, "goroutines were left behind:\n\n%s\n", strings.Join(otherGoroutines(), "\n\n"))
			status = 1
		}
	}
	os.Exit(status)
}

// otherGoroutines returns the stacks that pass through this module, bar the caller's.
func otherGoroutines() []string {
	dump := make([]byte, 1<<20)
	stacks := strings.Split(string(dump[:runtime.Stack(dump, true)]), "\n\n")
	return slices.DeleteFunc(stacks[1:], func(stack string) bool { return !strings.Contains(stack, "gpumr/gpumr/") })
}
