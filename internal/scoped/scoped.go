// Package scoped lets package mr recognise a scope, without adding to the API of either.
package scoped

// An Owner is a resource that frees the blocks which its callers drop, so that dropping a buffer is no leak.
type Owner interface{ ownsBlocks() }

// Mark makes the type that embeds it an [Owner].
type Mark struct{}

func (Mark) ownsBlocks() {}
