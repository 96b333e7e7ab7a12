// Package torture holds the tests that try whole stacks of resources: the fault sweep and the soak.
//
// A longer soak, or the replay of one that failed:
//
//	go test ./test/torture -run Soak -timeout 0 -soak.ops 100000000 -soak.seed 7
//
// A seed fixes the stacks and each goroutine's choices. How goroutines and streams interleave is the scheduler's.
package torture
