//go:build cgo

package cmr

// C is given a status and a text. Libraries pass that text on in their own errors, so the allocator keeps its recent
// failures, and finds the full error again by the text.

import (
	"fmt"
	"slices"
	"strings"
	"sync"
)

const (
	textPrefix = "gpumr: "
	// failuresKept allows for that many distinct failures between one of them and the question about it.
	failuresKept = 256
)

type failures struct {
	mu     sync.Mutex // guards the fields below
	recent []failure  // oldest first, each with another text
	free   error      // the first failure to free
}

type failure struct {
	text string
	err  error
}

// describe returns the text that C is given. It begins with the kind of failure, by which one that is no longer kept
// can still be matched.
func describe(err error) string {
	text := err.Error()
	if kind := statusOf(err).kind; kind != nil && !strings.HasPrefix(text, kind.Error()) {
		text = kind.Error() + ": " + text
	}
	text = textPrefix + strings.ReplaceAll(text, "\x00", " ")
	return strings.TrimSpace(text[:min(len(text), maxTextLength)])
}

// add keeps a failure, and returns its text.
func (f *failures) add(err error) string {
	text := describe(err)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.recent = slices.DeleteFunc(f.recent, func(old failure) bool { return old.text == text })
	f.recent = append(f.recent[max(0, len(f.recent)-failuresKept+1):], failure{text, err})
	return text
}

// quotedIn returns the failure whose text is part of a message, or nil. One text may begin another, so the longest
// wins.
func (f *failures) quotedIn(message string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	var best failure
	for _, kept := range f.recent {
		if len(kept.text) > len(best.text) && strings.Contains(message, kept.text) {
			best = kept
		}
	}
	return best.err
}

func (f *failures) noteFree(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.free == nil {
		f.free = fmt.Errorf("a free from C failed: %w", err)
	}
}

func (f *failures) firstFree() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.free
}

// Err returns the full error of the latest call from C that failed, on any thread, or nil.
func (a *Allocator) Err() error {
	a.failures.mu.Lock()
	defer a.failures.mu.Unlock()
	if len(a.failures.recent) == 0 {
		return nil
	}
	return a.failures.recent[len(a.failures.recent)-1].err
}

// Explain is for an error from a C or C++ library, which has only text. If that quotes a failure of this allocator, the
// result has the same text and also wraps the failure, so that [errors.Is] finds [mr.ErrOutOfMemory] and [errors.As]
// the [mr.OutOfMemoryError]. After 256 other failures it wraps only the first of those. Any other error, and nil, is
// returned as it is.
func (a *Allocator) Explain(err error) error {
	if err == nil {
		return nil
	}
	message := err.Error()
	if cause := a.failures.quotedIn(message); cause != nil {
		return explained{err, cause}
	}
	for _, known := range statuses {
		if strings.Contains(message, textPrefix+known.kind.Error()) {
			return explained{err, known.kind}
		}
	}
	return err
}

// An explained is a library's error, with the failure that it quotes.
type explained struct{ theirs, ours error }

func (e explained) Error() string   { return e.theirs.Error() }
func (e explained) Unwrap() []error { return []error{e.theirs, e.ours} }
