package trace

import (
	"bufio"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"regexp"
)

// This file reads the HTML page that PyTorch's _memory_viz.py makes of a snapshot. A script in the page has a list such
// as [{"name": "snapshot.pickle", "base64": "gASV..."}], and the rest of the page does not matter.

var (
	startsHTML = regexp.MustCompile(`(?i)^\s*<(!doctype html|!--|html|head|body|meta|script)`)
	// The base64 of every pickle starts with the same two characters.
	embeddedPickle = regexp.MustCompile(`"base64"\s{0,100}:\s{0,100}"(gA)`)
)

func (r *reading) readMemoryViz() error {
	if err := skipTo(r.in.Reader, embeddedPickle); errors.Is(err, io.EOF) {
		return errors.New("the HTML page holds no memory snapshot, as those from PyTorch's _memory_viz.py do; " +
			formatsRead)
	} else if err != nil {
		return fmt.Errorf("looking for a snapshot in the HTML page: %w", err)
	}
	decoded := base64.NewDecoder(base64.StdEncoding, &quotedText{source: r.in.Reader})
	if err := r.readSnapshot(bufio.NewReader(decoded)); err != nil {
		return fmt.Errorf("the page's snapshot: %w", err)
	}
	err := skipTo(r.in.Reader, embeddedPickle)
	if err == nil {
		r.warn(0, "the page has more than one snapshot, and only the first was read; give each snapshot a file")
		// Reading on checks gzip's checksum, unless the other snapshots are too large for that.
		if _, err = io.Copy(io.Discard, r.in); errors.Is(err, ErrTooLarge) {
			return nil
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// A quotedText reads the rest of a string in quotes, which has no escapes.
type quotedText struct {
	source *bufio.Reader
	closed bool
}

func (q *quotedText) Read(p []byte) (int, error) {
	if q.closed {
		return 0, io.EOF
	}
	n, err := readThrough(q.source, p, '"')
	if q.closed = n > 0 && p[n-1] == '"'; q.closed {
		return n - 1, io.EOF
	}
	return n, err
}
