package trace

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/gpumr/gpumr/mr/trace/internal/unpack"
)

// This file takes the events out of a Chrome trace, which is an object with a traceEvents array, or a bare array.
//
// A jsontext.Decoder reads the array. PyTorch writes backslashes, quotes and control characters into names unescaped,
// and a Decoder cannot go on after those. So an event that is not valid JSON is skipped as text, and the Decoder starts
// again at the next one. What is around the array is skipped as text too, since it may hold such a name.
//
// Package jsontext is the Go team's copy of encoding/json/jsontext, which Go 1.26 has only as an experiment. It is used
// because encoding/json takes several times as long over a profile.

const (
	maxJSONEvent      = 16 << 20
	shortestRealEvent = 48 // it has at least a phase, a name, a process, a thread and a time
)

var errSecondTrace = errors.New("more JSON follows the end of the trace; give each trace a file")

var (
	startOfEvents = regexp.MustCompile(`"traceEvents"\s{0,100}:\s{0,100}\[`)
	// The keys show a memory event whose name is what was damaged.
	memoryEventText = regexp.MustCompile(`"(?:\[memory\]|\[OutOfMemory\]|Device Type|Total Allocated|Total Reserved)"`)

	// These match what follows an event's closing brace. The keys tell an event from an object inside one.
	nextEvent   = regexp.MustCompile(`^\s*,\s*(\{)\s*"(?:ph|name|cat|ts|pid|tid|args)"`)
	endOfEvents = regexp.MustCompile(`^\s*,?\s*\]`)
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

// A chromeTrace reads the array of events.
type chromeTrace struct {
	in          *unpack.Input
	bare        bool   // the array is the whole file
	count       int    // of the events so far
	size        int    // of the latest event, in bytes
	text        []byte // what the decoder has been given since the end of the latest event
	readErr     error  // of the latest Read
	lastInvalid []byte // the start of the latest event that was not valid JSON
}

// An eventFunc gets an event and its position from 1.
type eventFunc func(e *profileEventJSON, position int) error

// openChromeTrace reads through the array's opening bracket. It returns io.EOF if there is no array.
func openChromeTrace(in *unpack.Input, head []byte) (*chromeTrace, error) {
	c := &chromeTrace{in: in, bare: bytes.TrimSpace(head)[0] == '['}
	if !c.bare {
		return c, skipTo(in.Reader, startOfEvents)
	}
	_, err := in.ReadSlice('[')
	return c, err
}

// Read stops after each closing brace, so that a Decoder which fails has not taken the events that follow.
func (c *chromeTrace) Read(p []byte) (n int, _ error) {
	if len(c.text) >= maxJSONEvent {
		c.readErr = fmt.Errorf("%w: a JSON event is longer than %d bytes", ErrTooLarge, maxJSONEvent)
		return 0, c.readErr
	}
	n, c.readErr = readThrough(c.in.Reader, p[:min(len(p), maxJSONEvent-len(c.text))], '}')
	c.text = append(c.text, p[:n]...)
	return n, c.readErr
}

// eachEvent calls use with each event that is valid JSON. It reports whether the array was complete.
func (c *chromeTrace) eachEvent(use eventFunc) (complete bool, err error) {
	var decoder jsontext.Decoder
	for err == nil {
		c.text = nil // lastInvalid may have its buffer
		decoder.Reset(io.MultiReader(strings.NewReader("["), c),
			jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
		err = c.decodeEvents(&decoder, use)
		switch syntax, invalid := errors.AsType[*jsontext.SyntacticError](err); {
		case invalid && !errors.Is(err, io.ErrUnexpectedEOF):
			complete, err = c.skipInvalidEvent(c.text, syntax.Err)
		case c.readErr != nil && errors.Is(err, c.readErr):
			err = c.readErr // without the decoder's prefix
		case err == nil:
			rest := bufio.NewReader(io.MultiReader(bytes.NewReader(decoder.UnreadBuffer()), c.in))
			complete, err = true, cmp.Or(skipTo(rest, memoryEventText), errSecondTrace)
		}
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		// The input keeps its error, so this tells its end from a failure that looks like one.
		if _, err = c.in.Peek(1); errors.Is(err, io.EOF) {
			return complete, nil
		}
	}
	return false, err
}

// decodeEvents reads an array to its end.
func (c *chromeTrace) decodeEvents(decoder *jsontext.Decoder, use eventFunc) error {
	if _, err := decoder.ReadToken(); err != nil {
		return err
	}
	var e profileEventJSON
	for next := decoder.PeekKind(); next != ']'; next = decoder.PeekKind() {
		if next != jsontext.KindInvalid || len(bytes.TrimSpace(c.text)) > 0 { // the end of the input is no event
			c.count++
		}
		if err := e.read(decoder); err != nil {
			return err
		}
		c.size = len(c.text) - len(decoder.UnreadBuffer())
		if c.size == len(c.text) {
			c.text = c.text[:0] // an object ends where a read did, so its buffer serves again
		} else {
			c.text = c.text[c.size:]
		}
		if err := use(&e, c.count); err != nil {
			return err
		}
	}
	_, err := decoder.ReadToken()
	return err
}

// skipInvalidEvent reads up to the next event, given the text that the decoder had read of an invalid one. If there is
// no next event, it returns io.EOF and reports whether the array was closed. It never skips a memory event.
func (c *chromeTrace) skipInvalidEvent(text []byte, cause error) (complete bool, err error) {
	complete = endOfEvents.Match(text) // a comma may come before the closing bracket
	for first := true; ; first, text = false, nil {
		if !bytes.HasSuffix(text, []byte("}")) {
			var rest []byte
			rest, err = c.in.ReadBytes('}')
			text = append(text, rest...)
		}
		// Many real events in a row can be invalid, and they are no filler.
		if first && len(text) >= shortestRealEvent && !bytes.Equal(text, c.lastInvalid) {
			c.in.CountEventOfSize(len(text))
			c.lastInvalid = text
		} else {
			c.in.CountNonEvent()
		}
		switch {
		case bytes.Contains(text, []byte(`"traceEvents"`)):
			return false, errSecondTrace
		case memoryEventText.Match(text):
			return false, fmt.Errorf("a memory event is damaged: %w", cause)
		case err != nil:
			return complete, err
		case bytes.IndexByte(text, 0) >= 0: // PyTorch writes none, so they stand where other events were
			return false, errors.New("the JSON is damaged: it has NULs among its events")
		}
		ahead, _ := c.in.Peek(longestMatch) // an error comes again
		if match := nextEvent.FindSubmatchIndex(ahead); match != nil {
			_, err = c.in.Discard(match[2])
			return false, err
		}
		complete = complete || endOfEvents.Match(ahead)
	}
}
