// Package mr is the vocabulary of gpumr: memory resources, typed pointers and buffers, devices, streams and errors.
//
// A [MemoryResource] hands out memory of one kind. Packages device, managed, pinned and host make the base resources,
// pool sub-allocates from any of them, adapt decorates them, and caching gives a ready-made stack.
//
// A program imports a back end, calls [Open], builds a resource, and takes buffers from it with [Make].
// All types are safe for concurrent use unless they say otherwise.
package mr
