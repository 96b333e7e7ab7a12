// Package onnxmr has ONNX Runtime allocate from a gpumr stack, through the unmodified binding
// github.com/yalue/onnxruntime_go. An inference service then has a cap, its tensors in profiles and metrics, and its
// memory back when it is idle, with or without a GPU.
//
// Use gives the runtime its host memory, and NewCUDAHooks serves its CUDA provider. Both need Linux and cgo, but no
// header of the runtime's.
package onnxmr
