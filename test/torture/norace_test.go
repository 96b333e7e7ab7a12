//go:build !race

package torture

const defaultOps = 100_000
