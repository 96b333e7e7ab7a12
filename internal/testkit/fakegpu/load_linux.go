package fakegpu

import "github.com/ebitengine/purego"

// load opens a library, and returns a function that finds its symbols.
func load(path string) (symbol func(name string) (uintptr, error), err error) {
	handle, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	return func(name string) (uintptr, error) { return purego.Dlsym(handle, name) }, err
}
