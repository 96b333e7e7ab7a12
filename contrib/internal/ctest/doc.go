// Package ctest builds the C and C++ side of a test and calls it, since a Go test file cannot use cgo.
package ctest
