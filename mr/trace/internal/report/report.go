// Package report writes the page that shows a trace: one HTML file with its style, its script and its data inside.
package report

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"io"
	"io/fs"
	"strings"
)

//go:embed page
var files embed.FS

// Write writes the page. Text in data reaches it only as JSON, and the script sets it only as text. Should that ever
// fail, the page's policy still runs no script but ours, parses no markup and loads nothing.
func Write(w io.Writer, data *Data) error {
	encoded, err := json.Marshal(data) // which escapes <, so that no text can end the element
	if err != nil {
		return err
	}
	style, script := join("page/*.css"), join("page/*.js")
	policy := fmt.Sprintf("default-src 'none'; style-src %s; script-src %s; img-src data:; base-uri 'none'; "+
		"form-action 'none'; require-trusted-types-for 'script'", hash(style), hash(script))
	_, err = strings.NewReplacer(
		"{{policy}}", policy,
		"{{name}}", html.EscapeString(data.Name),
		"{{style}}", style,
		"{{data}}", string(encoded),
		"{{script}}", script,
	).WriteString(w, join("page/index.html"))
	return err
}

// join returns the files that match a pattern, in the order of their names.
func join(pattern string) string {
	var all []byte
	names, _ := fs.Glob(files, pattern) // embedded files cannot fail
	for _, name := range names {
		content, _ := files.ReadFile(name)
		all = append(all, content...)
	}
	return strings.ReplaceAll(string(all), "\r\n", "\n") // as a browser does before it checks the hash
}

func hash(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// A Column is a long list of numbers below 2^52. The zero Column is empty.
type Column struct {
	length int
	last   int64
	deltas []byte
}

// Append adds a number.
func (c *Column) Append(n int64) {
	c.deltas = binary.AppendVarint(c.deltas, n-c.last)
	c.length, c.last = c.length+1, n
}

// MarshalJSON writes the differences between neighbours as gzipped varints, which comes to about a byte a number.
func (c *Column) MarshalJSON() ([]byte, error) {
	var packed bytes.Buffer
	zip := gzip.NewWriter(&packed)
	_, err := zip.Write(c.deltas)
	if err = errors.Join(err, zip.Close()); err != nil {
		return nil, err
	}
	return json.Marshal(struct {
		Length int    `json:"length"`
		Packed []byte `json:"packed"`
	}{c.length, packed.Bytes()})
}
