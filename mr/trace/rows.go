package trace

import (
	"bufio"
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"strings"
)

// maxRowBytes bounds a row together with the empty lines before it.
const maxRowBytes = 1 << 20

// A rowScanner splits text into rows. It splits lines without quotes itself, which is much faster, and
// leaves the rest to encoding/csv. The two take turns at one buffer.
type rowScanner struct {
	line         int  // where the last row, or the error, starts
	unterminated bool // that row is on the last line, which has no newline

	header *header
	source io.Reader
	buffer *bufio.Reader
	quoted *csv.Reader

	plain      string // whole lines without quotes, already taken from the buffer
	plainLines int    // how many have been split, and the header's; quoted counts its own
	quotedEnd  int    // quoted's count at the end of its last row
	fields     []string
	sinceRow   int // bytes read from the source since a row was found
	lastByte   byte
}

func newRowScanner(source io.Reader, h *header) *rowScanner {
	s := &rowScanner{header: h, source: source, plainLines: h.line}
	s.buffer = bufio.NewReaderSize(s, 32<<10)
	s.quoted = h.newReader(s.buffer) // which adds no buffer of its own to a bufio.Reader
	return s
}

// Read fills the buffer.
func (s *rowScanner) Read(p []byte) (int, error) {
	if s.sinceRow > maxRowBytes {
		return 0, fmt.Errorf("%w: no row ends within %d bytes", ErrTooLarge, maxRowBytes)
	}
	n, err := s.source.Read(p)
	if s.header.bareCR {
		copy(p, bytes.ReplaceAll(p[:n], []byte("\r"), []byte("\n")))
	}
	if n > 0 {
		s.sinceRow, s.lastByte = s.sinceRow+n, p[n-1]
	}
	return n, err
}

// next returns the next row's fields, which may have spaces around them. They are valid until the next call.
func (s *rowScanner) next() ([]string, error) {
	if s.plain == "" {
		ahead, _ := s.buffer.Peek(s.buffer.Buffered())
		ahead, _, _ = bytes.Cut(ahead, []byte(`"`))
		s.plain = string(ahead[:bytes.LastIndexByte(ahead, '\n')+1])
		_, _ = s.buffer.Discard(len(s.plain)) // they are buffered
	}
	for s.plain != "" {
		end := strings.IndexByte(s.plain, '\n')
		text := s.plain[:end]
		if s.plain, s.plainLines = s.plain[end+1:], s.plainLines+1; text != "" {
			s.line, s.sinceRow = s.plainLines+s.quotedEnd, 0
			return s.split(text), nil
		}
	}
	return s.nextQuoted()
}

func (s *rowScanner) split(text string) []string {
	fields, separator, start := s.fields[:0], byte(s.header.separator), 0
	for i := range len(text) {
		if text[i] == separator {
			fields, start = append(fields, text[start:i]), i+1
		}
	}
	s.fields = append(fields, text[start:])
	return s.fields
}

func (s *rowScanner) nextQuoted() ([]string, error) {
	fields, err := s.quoted.Read()
	s.unterminated = s.buffer.Buffered() == 0 && s.lastByte != '\n' && s.lastByte != '\r'
	if syntax, ok := errors.AsType[*csv.ParseError](err); ok {
		s.line, s.unterminated = s.plainLines+syntax.StartLine, s.unterminated && syntax.StartLine == syntax.Line
		return nil, syntax.Err
	}
	if err != nil {
		s.line = s.plainLines + s.quotedEnd + 1
		return nil, err
	}
	first, _ := s.quoted.FieldPos(0)
	last, _ := s.quoted.FieldPos(len(fields) - 1)
	s.line, s.quotedEnd, s.sinceRow = s.plainLines+first, last+strings.Count(fields[len(fields)-1], "\n"), 0
	return fields, nil
}
