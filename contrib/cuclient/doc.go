// Package cuclient has only a test, which proves that a cgo binding and this library work in one process.
//
// The program in testdata/client uses gorgonia.org/cu. It is a module of its own, because it builds only with the CUDA
// toolkit, and because that binding's old dependencies clash with Arrow's.
package cuclient
