package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/gpumr/gpumr/internal/atomicfile"
)

// The files that a full run writes, from the repository's root.
const (
	readmePath = "README.md"
	pagePath   = "docs/performance.md"
	csvPath    = "docs/performance.csv"
	chartPath  = "docs/performance.svg"
)

// The tables replace what is between these lines of the README and the page.
const (
	beginMarker = "<!-- go run ./bench/compare writes from here -->\n"
	endMarker   = "<!-- to here -->\n"
)

// prose holds the hand-written parts of a page, with the markers.
type prose struct{ before, after string }

func (p prose) around(tables string) string { return p.before + "\n" + tables + "\n" + p.after }

func readProse(path string) (prose, error) {
	page, err := os.ReadFile(path)
	if err != nil {
		return prose{}, err
	}
	before, rest, _ := strings.Cut(string(page), beginMarker)
	_, after, found := strings.Cut(rest, endMarker)
	if !found {
		return prose{}, fmt.Errorf("%s lacks the lines %q and %q", path, beginMarker, endMarker)
	}
	return prose{before + beginMarker, endMarker + after}, nil
}

func readPages(root string) (readme, page prose, err error) {
	readme, readmeErr := readProse(filepath.Join(root, readmePath))
	page, pageErr := readProse(filepath.Join(root, pagePath))
	return readme, page, errors.Join(readmeErr, pageErr)
}

func (c *comparison) publish(ctx context.Context, root string) error {
	readme, page, err := readPages(root)
	if err != nil {
		return err
	}
	write := func(path, text string) error {
		return atomicfile.Write(ctx, filepath.Join(root, path), func(w io.Writer) error {
			_, err := io.WriteString(w, text)
			return err
		})
	}
	return errors.Join(
		write(readmePath, readme.around(c.headline())),
		write(pagePath, page.around(c.summary()+pricesTable())),
		write(chartPath, c.chart()),
		atomicfile.Write(ctx, filepath.Join(root, csvPath), c.writeCSV))
}
