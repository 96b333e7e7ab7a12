//go:build !(race && linux)

package gpuapi

// skipExitHandlers has nothing to do: without the race detector, Go runs none.
func skipExitHandlers() {}
