// Package atomicfile writes files that appear whole or not at all.
package atomicfile

import (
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
// path is as it was and nothing is left behind. An existing file keeps its permissions, and a link its target.
// What cannot be replaced, such as a pipe or /dev/null, is written directly.
func Write(ctx context.Context, path string, write func(io.Writer) error) error {
	err := replace(ctx, path, write)
	if err == nil {
		return nil
	}
	if pathErr, ok := err.(*fs.PathError); ok { //nolint:errorlint // only a bare one names just the temporary file
		err = pathErr.Err
	}
	return fmt.Errorf("write %s: %w", path, err)
}

func replace(ctx context.Context, path string, write func(io.Writer) error) error {
	old, err := os.Stat(path)
	exists := err == nil
	if exists && !old.Mode().IsRegular() {
		f, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		return errors.Join(write(cancellable{ctx, f}), f.Close())
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	// Not os.CreateTemp, whose files ignore the umask.
	temp := filepath.Join(filepath.Dir(path), ".gpumr-"+rand.Text()+".tmp")
	f, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	defer os.Remove(temp)
	defer f.Close()
	if exists {
		_ = f.Chmod(old.Mode().Perm()) // some file systems have no permissions
	}
	if err := write(cancellable{ctx, f}); err != nil {
		return err
	}
	if err := errors.Join(f.Sync(), f.Close(), ctx.Err()); err != nil {
		return err
	}
	return os.Rename(temp, path)
}

type cancellable struct {
	ctx context.Context
	w   io.Writer
}

func (c cancellable) Write(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.w.Write(p)
}
