package trace

import (
	"bufio"
	"bytes"
	"regexp"
)

// This file finds places in text that may be too large to hold.

// longestMatch is more than the length of any match of a pattern that is given to skipTo.
const longestMatch = 256

// skipTo reads through the next match of pattern or, if the pattern has a group, up to the start of that group.
// It returns io.EOF if there is no match.
func skipTo(text *bufio.Reader, pattern *regexp.Regexp) error {
	for {
		window, err := text.Peek(text.Size())
		if match := pattern.FindSubmatchIndex(window); match != nil {
			_, err := text.Discard(match[1+pattern.NumSubexp()])
			return err
		}
		if err != nil {
			_, _ = text.Discard(len(window)) // they are buffered
			return err
		}
		_, _ = text.Discard(len(window) - longestMatch)
	}
}

// readThrough fills p, but stops early after a delimiter or at an error.
func readThrough(text *bufio.Reader, p []byte, delimiter byte) (n int, err error) {
	for n < len(p) {
		if _, err := text.Peek(1); err != nil {
			return n, err
		}
		chunk, _ := text.Peek(min(len(p)-n, text.Buffered()))
		if i := bytes.IndexByte(chunk, delimiter); i >= 0 {
			p = p[:n+i+1]
		}
		copied := copy(p[n:], chunk)
		_, _ = text.Discard(copied) // they are buffered
		n += copied
	}
	return n, nil
}
