// Package scale checks, by counting, how the driver calls and other work of an operation grow with the number of
// streams, waiters or live blocks.
package scale
