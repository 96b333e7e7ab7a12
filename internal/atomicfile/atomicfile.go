// Package atomicfile writes files that appear whole or not at all.
package atomicfile

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// Write gives write a temporary file and, if all goes well, renames it to path. After an error or a cancellation,
// path is as it was and nothing is left behind. A cancellation removes the temporary file at once, even if write does
// not return. An existing file keeps its permissions, and a link its target.
// What cannot be replaced, such as a pipe or /dev/null, is written directly.
func Write(ctx context.Context, path string, write func(io.Writer) error) error {
	err := replace(ctx, path, write)
	if err == nil {
		return nil
	}
	// After a cancellation, other errors come from the file having been removed.
	return fmt.Errorf("write %s: %w", path, cmp.Or(ctx.Err(), cause(err)))
}

// cause drops the file's name from an error of package os, since it may be the temporary file's.
func cause(err error) error {
	switch named := err.(type) { //nolint:errorlint // one that is wrapped has more to say
	case *fs.PathError:
		return named.Err
	case *os.LinkError:
		return named.Err
	}
	return err
}

// follow returns where a chain of links ends, even if nothing is there yet. The chain must not be a loop.
func follow(path string) string {
	target, err := os.Readlink(path)
	if err != nil {
		return path
	}
	if !filepath.IsAbs(target) {
		dir, _ := filepath.Split(path)
		target = dir + target // not Join, which would take ".." out of a folder that is itself a link
	}
	return follow(target)
}

func replace(ctx context.Context, path string, write func(io.Writer) error) error {
	old, err := os.Stat(path)
	exists := err == nil
	if !exists && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if exists {
		// A rename would also replace a file that the user may not write.
		f, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		if !old.Mode().IsRegular() {
			return errors.Join(write(cancellable{ctx, f}), cause(f.Close()))
		}
		_ = f.Close() // nothing was written
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	path = follow(path)
	dir, _ := filepath.Split(path)
	// Not os.CreateTemp, whose files ignore the umask.
	temp := dir + ".gpumr-" + rand.Text() + ".tmp"
	f, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	discard := func() {
		_ = f.Close() // Windows removes no open file
		_ = os.Remove(temp)
	}
	defer discard()
	defer context.AfterFunc(ctx, discard)()
	if exists {
		_ = f.Chmod(old.Mode().Perm()) // some file systems have no permissions
	}
	if err := write(cancellable{ctx, f}); err != nil {
		return err
	}
	if err := cmp.Or(f.Sync(), f.Close(), ctx.Err()); err != nil {
		return err
	}
	return os.Rename(temp, path)
}

type cancellable struct {
	ctx  context.Context
	file *os.File
}

func (c cancellable) Write(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := c.file.Write(p)
	return n, cause(err)
}
