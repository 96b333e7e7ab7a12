// Package adapt decorates memory resources. Every adaptor takes its upstream first, keeps the contract of
// [mr.MemoryResource], and hides none of the upstream's abilities, so they stack in any order.
//
// Some change what a resource does: they limit it, order its frees, clear or guard its blocks, or make it fail.
//
// One watches it. An [Observer] turns each call into an [mr.Record] and hands that to the sinks attached at the time:
// a [LogSink], a [CSV] file, a [History], a leak [Tracker], [OnOutOfMemory], a profile from package profile, or a
// [SinkFunc] of your own. [Log] is the short way to an observer with a logger.
package adapt
