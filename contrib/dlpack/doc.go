// Package dlpack hands buffers to other libraries as DLPack tensors, and takes theirs as views, with no copy.
// It needs cgo, but not DLPack's header.
//
// DLPack itself names no stream. Each function here takes the one on which the two libraries agree, and neither side's
// memory is freed before the work on it is done.
package dlpack
