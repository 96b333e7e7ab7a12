package trace

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
)

const (
	maxJSONDepth = 1000
	maxJSONEvent = 16 << 20

	noJSONSnapshots = "a memory snapshot is read only as a pickle"
)

// startsJSON tells a JSON trace from a CSV file whose title is in brackets.
func startsJSON(head []byte) bool {
	if head = bytes.TrimSpace(head); len(head) < 2 {
		return false
	}
	switch string([]byte{head[0], bytes.TrimSpace(head[1:])[0]}) {
	case `{"`, `{}`, `[{`, `[]`:
		return true
	}
	return false
}

// A chromeScanner finds the events in a Chrome trace: the objects in its traceEvents array, or in a bare array.
//
// It only follows quotes and brackets, because PyTorch writes backslashes, quotes and control characters into the
// names of other events unescaped. A json.Decoder cannot go on after such an event, so it would lose the whole trace.
type chromeScanner struct {
	use func(event []byte) error

	depth       int
	eventsDepth int // the depth inside the array of events, or 0 outside it
	found       bool
	bare        bool // the array is the whole file
	inString    bool
	escaped     bool
	line        int
	held        []byte // the event or top-level string being read, or the last such string
	holding     bool
}

// scan calls s.use with each event. It reports whether the JSON was complete.
func (s *chromeScanner) scan(r *bufio.Reader) (complete bool, err error) {
	for {
		chunk, err := r.Peek(r.Size())
		if fault := s.feed(chunk); fault != nil {
			return false, fmt.Errorf("line %d: %w", s.line+1, fault)
		}
		_, _ = r.Discard(len(chunk)) // they are buffered
		switch {
		case err == nil:
		case !errors.Is(err, io.EOF):
			return false, err
		case !s.found:
			return false, errors.New("the JSON has no traceEvents array, so it is no profiler trace; " +
				noJSONSnapshots)
		default:
			return s.depth == 0, nil
		}
	}
}

var jsonSyntax = [256]bool{'"': true, '\\': true, '\n': true, '{': true, '}': true, '[': true, ']': true}

func (s *chromeScanner) feed(chunk []byte) error {
	from, i := 0, 0 // chunk[from:] is not yet in held
	if s.escaped && len(chunk) > 0 {
		s.escaped, i = false, 1
	}
	for ; i < len(chunk); i++ {
		c := chunk[i]
		if !jsonSyntax[c] {
			continue
		}
		switch {
		case c == '\n':
			if s.inString {
				return errors.New("the JSON is damaged: a string is not closed")
			}
			s.line++
		case c == '\\':
			i++
			s.escaped = i == len(chunk)
		case c == '"':
			if s.inString = !s.inString; s.depth == 1 && s.inString {
				s.held, s.holding, from = s.held[:0], true, i+1
			} else if s.depth == 1 {
				s.held, s.holding = append(s.held, chunk[from:i]...), false
			}
		case s.inString:
		case c == '{' || c == '[':
			if err := s.open(c); err != nil {
				return err
			}
			if s.eventsDepth > 0 && s.depth == s.eventsDepth+1 {
				s.held, s.holding, from = s.held[:0], true, i
			}
		case s.depth == 0:
			return errors.New("the JSON is damaged: a bracket closes nothing")
		default:
			if s.depth--; s.depth < s.eventsDepth {
				s.eventsDepth = 0
			} else if s.depth == s.eventsDepth && s.holding {
				s.held, s.holding = append(s.held, chunk[from:i+1]...), false
				if err := s.use(s.held); err != nil {
					return err
				}
			}
		}
	}
	if s.holding {
		if s.held = append(s.held, chunk[from:]...); len(s.held) > maxJSONEvent {
			return fmt.Errorf("%w: a JSON value is longer than %d bytes", ErrTooLarge, maxJSONEvent)
		}
	}
	return nil
}

func (s *chromeScanner) open(bracket byte) error {
	switch s.depth++; {
	case s.depth > maxJSONDepth:
		return fmt.Errorf("%w: the JSON nests deeper than %d", ErrTooLarge, maxJSONDepth)
	case s.depth == 1 && s.found:
		return errors.New("more JSON follows the end of the trace")
	case bracket == '[' && !s.found && (s.depth == 1 || s.depth == 2 && string(s.held) == "traceEvents"):
		s.eventsDepth, s.found, s.bare = s.depth, true, s.depth == 1
	}
	return nil
}
