//go:build race

package lifetime

// The race detector makes each stack several times slower.
const defaultStacks = 300
