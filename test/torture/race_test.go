//go:build race

package torture

const defaultOps = 30_000
