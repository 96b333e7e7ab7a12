package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/gpumr/gpumr/internal/atomicfile"
)

// An outputFile is what a command's -o names.
type outputFile struct {
	*app
	path string
}

func (a *app) newOutputFile(cmd *cobra.Command) *outputFile {
	out := &outputFile{app: a}
	cmd.Flags().StringVarP(&out.path, "output", "o", "", "the `file` to write, or - for standard output")
	return out
}

// check finds the usual faults before any long work. It refuses to replace the input, since no output keeps all that
// was in it.
func (out *outputFile) check(input fs.FileInfo) error {
	switch info, err := os.Stat(out.path); {
	case out.path == "":
		return usageError("name the file to write with -o")
	case out.path == standardStream:
	case err != nil:
		dir, _ := filepath.Split(out.path)
		if _, err := os.Stat(dir + "."); err != nil {
			return fmt.Errorf("write %s: %w", out.path, errors.Unwrap(err))
		}
	case info.IsDir():
		return fmt.Errorf("write %s: it is a directory", out.path)
	case info.Mode().IsRegular() && os.SameFile(input, info):
		return usageError(fmt.Sprintf("%q is the input; write to another file", out.path))
	}
	return nil
}

// write writes to standard output, or to a file that appears whole or not at all.
func (out *outputFile) write(ctx context.Context, write func(io.Writer) error) error {
	// The shell may be appending to the file behind /dev/stdout.
	if info, _ := os.Stat(out.path); out.path == standardStream || os.SameFile(info, fileBehind(out.stdout)) {
		out.progress.clear()
		return write(out.stdout)
	}
	return atomicfile.Write(ctx, out.path, func(w io.Writer) error {
		return write(&meter{to: w, progress: out.progress})
	})
}

// A meter shows how much has been written.
type meter struct {
	to       io.Writer
	progress *progress
	written  int64
}

func (m *meter) Write(p []byte) (int, error) {
	m.written += int64(len(p))
	m.progress.show(func() string { return "writing: " + size(m.written) })
	return m.to.Write(p)
}
