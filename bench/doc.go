// Package bench has the benchmarks of every resource and adaptor, and of trace replay, named for benchstat:
//
//	go test ./bench -bench . -count 10
//
// They run on the simulator, or on the device that GPUMR_DEVICE names. If GPUMR_TRACES is set, the real traces in its
// replay folder are replayed too. The program in bench/compare measures other libraries beside this one.
package bench
