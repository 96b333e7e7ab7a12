package atomicfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func text(s string) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.WriteString(w, s)
		return err
	}
}

func requireHolds(t *testing.T, path, want string) {
	t.Helper()
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func TestFileAppearsWholeOrNotAtAll(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "out")
	require.NoError(t, Write(t.Context(), path, text("old")))

	require.ErrorIs(t, Write(t.Context(), path, func(w io.Writer) error {
		require.NoError(t, text("half")(w))
		requireHolds(t, path, "old")
		return io.ErrShortWrite
	}), io.ErrShortWrite)
	ctx, cancel := context.WithCancel(t.Context())
	require.ErrorIs(t, Write(ctx, path, func(w io.Writer) error {
		cancel()
		require.ErrorIs(t, text("late")(w), context.Canceled)
		return nil
	}), context.Canceled)

	requireHolds(t, path, "old")
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, entries, 1)
}

func TestErrorNamesTheTargetNotTheTemporaryFile(t *testing.T) {
	dir := t.TempDir()
	err := Write(t.Context(), filepath.Join(dir, "missing", "out"), text(""))
	require.ErrorIs(t, err, fs.ErrNotExist)
	assert.NotContains(t, err.Error(), ".tmp")
	require.ErrorContains(t, Write(t.Context(), dir, text("")), dir)

	err = Write(t.Context(), filepath.Join(dir, "out"), func(w io.Writer) error {
		require.NoError(t, w.(cancellable).file.Close()) // so that writes fail, as on a full disk
		return errors.Join(text("lost")(w))
	})
	require.ErrorIs(t, err, fs.ErrClosed)
	assert.NotContains(t, err.Error(), ".tmp")
}

func TestReadOnlyFileIsReplacedOnlyByWhoMayWriteIt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "out")
	require.NoError(t, os.WriteFile(path, []byte("old"), 0o400))
	if err := Write(t.Context(), path, text("new")); os.Geteuid() == 0 {
		require.NoError(t, err)
		requireHolds(t, path, "new")
	} else {
		require.ErrorIs(t, err, fs.ErrPermission)
		requireHolds(t, path, "old")
	}
}

func TestLinksPermissionsAndPipesSurvive(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("needs Unix links and permissions")
	}
	target, link := filepath.Join(t.TempDir(), "target"), filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.WriteFile(target, nil, 0o600))
	require.NoError(t, os.Symlink(target, link))
	require.NoError(t, Write(t.Context(), link, text("new")))
	requireHolds(t, target, "new")
	info, err := os.Stat(target)
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o600), info.Mode().Perm())

	require.NoError(t, os.Remove(target))
	require.NoError(t, Write(t.Context(), link, text("again")))
	requireHolds(t, target, "again")
	require.NoError(t, os.Remove(target))
	require.NoError(t, os.Symlink("target", target))
	require.Error(t, Write(t.Context(), link, text("a loop")))

	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	require.NoError(t, Write(t.Context(), fmt.Sprint("/dev/fd/", w.Fd()), text("piped")))
	require.NoError(t, w.Close())
	piped, err := io.ReadAll(r)
	require.NoError(t, err)
	assert.Equal(t, "piped", string(piped))
}

func TestACancellationRemovesTheTemporaryFileThoughTheWriterIsStuck(t *testing.T) {
	dir := t.TempDir()
	ctx, cancel := context.WithCancel(t.Context())
	require.ErrorIs(t, Write(ctx, filepath.Join(dir, "out"), func(io.Writer) error {
		for cancel(); ; runtime.Gosched() {
			if entries, err := os.ReadDir(dir); err != nil || len(entries) == 0 {
				return err
			}
		}
	}), context.Canceled)
}
