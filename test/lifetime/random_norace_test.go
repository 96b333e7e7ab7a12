//go:build !race

package lifetime

const defaultStacks = 1200
