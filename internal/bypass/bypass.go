// Package bypass lets the caching allocator skip those of its layers that would only pass a call on.
package bypass

import "sync/atomic"

// Load returns a count that is 0 while a layer from adapt.Observe or adapt.MultiStream has no work of its own.
// Package adapt sets Load as it starts, so that none of this shows in its API.
var Load func(layer any) *atomic.Int64
