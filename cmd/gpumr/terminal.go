package main

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"github.com/gpumr/gpumr/internal/units"
)

// plain escapes what a terminal would obey and not show. File names and all that is read from a file go through it.
func plain(text string) string {
	var b strings.Builder
	for _, r := range text { // a byte that is not UTF-8 becomes U+FFFD
		if unicode.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// plainLines is plain for a message of several lines. The later ones are indented, so none passes for a new message.
func plainLines(text, indent string) string {
	lines := strings.Split(strings.TrimRight(strings.ReplaceAll(text, "\n\t", "\n  "), "\n"), "\n")
	for i, line := range lines {
		lines[i] = plain(line)
	}
	return strings.Join(lines, "\n"+indent)
}

var english = message.NewPrinter(language.English)

// count gives "1 stream" or "1,024 streams".
func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return english.Sprintf("%d %s", n, noun)
}

func size(bytes int64) string { return units.Format(int(bytes)) }

// duration shows a time in milliseconds, so that those of a column compare at a glance.
func duration(d time.Duration) string { return english.Sprintf("%.2f ms", d.Seconds()*1000) }

// fileBehind describes the file that a standard stream is, or returns nil.
func fileBehind(stream any) (info fs.FileInfo) {
	if file, ok := stream.(*os.File); ok {
		info, _ = file.Stat()
	}
	return info
}

// isTerminal reports whether a standard stream is a terminal.
func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// A progress is a line on a terminal that says what is going on. It uses no escape codes, so any terminal will do.
type progress struct {
	terminal io.Writer // nil if there is none
	interval time.Duration

	mu    sync.Mutex // guards the fields below; an abandoned read may still report
	last  time.Time
	width int
}

func newProgress(w io.Writer) *progress {
	p := &progress{interval: 100 * time.Millisecond, last: time.Now()}
	if isTerminal(w) {
		p.terminal = w
	}
	return p
}

// show replaces the line, unless it has only just changed.
func (p *progress) show(text func() string) {
	const maxWidth = 60 // a line that wraps cannot be overwritten
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.terminal == nil || time.Since(p.last) < p.interval {
		return
	}
	line := fmt.Sprintf("%.*s", maxWidth, plain(text()))
	fmt.Fprintf(p.terminal, "\r%-*s", p.width, line)
	p.last, p.width = time.Now(), max(p.width, utf8.RuneCountInString(line))
}

func (p *progress) clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.width > 0 {
		fmt.Fprintf(p.terminal, "\r%*s\r", p.width+len("^C"), "")
		p.width = 0
	}
}
