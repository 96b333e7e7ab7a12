// Package raw turns addresses outside Go's heap into pointers and slices. It is the one place that does.
package raw

import "unsafe"

// Pointer converts an address. Reading it back through memory is the form that go vet accepts.
// Once inlined the result is still an integer to Go 1.26's compiler, which crashes on a fixed-size copy through it.
//
//go:noinline
func Pointer[A ~uintptr](addr A) unsafe.Pointer {
	return *(*unsafe.Pointer)(unsafe.Pointer(&addr))
}

// Slice returns the n elements at a host-visible address.
func Slice[T any, A ~uintptr](addr A, n int) []T {
	if n == 0 {
		return nil
	}
	return unsafe.Slice((*T)(Pointer(addr)), n)
}

// Bytes returns the memory of a slice of pointer-free elements.
func Bytes[T any](s []T) []byte {
	var element T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(element)))
}
