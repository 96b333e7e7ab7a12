package sim

import (
	"strconv"
	"syscall"
)

// goroutineID tells a goroutine that is inside Do from every other. It has its thread to itself there, and the
// thread's id costs a hundredth of a stack trace.
func goroutineID() string { return strconv.Itoa(syscall.Gettid()) }
