//go:build race && linux

package gpuapi

import "github.com/gpumr/gpumr/mr/driver/internal/dl"

// skipExitHandlers makes the program end as it would without the race detector.
//
// A Go program runs no C exit handlers, but the race detector ends it with C's exit, which does. Those of HIP 6.3 then
// use freed memory if the exiting thread has called HIP and another thread loaded it, which in Go is down to chance.
// The last handler added is the first to run, and on_exit gives it the status: so _exit is made that handler.
func skipExitHandlers() {
	libc, err := dl.Open("libc.so.6")
	if err != nil {
		return
	}
	onExit, err := libc.Symbol("on_exit")
	if err != nil {
		return
	}
	if exitNow, err := libc.Symbol("_exit"); err == nil {
		ccall(onExit, []uintptr{exitNow, 0})
	}
}
