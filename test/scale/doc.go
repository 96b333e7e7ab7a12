// Package scale checks, by counting, that no operation costs more with more streams, waiters or live blocks.
package scale
