package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/gpumr/gpumr/mr/trace"
)

// standardStream is the file name that means standard input or output.
const standardStream = "-"

const errStdinTwice = usageError("standard input can be read only once")

// An input reads the traces that a command is given.
type input struct {
	*app
	device *int
}

// newInput gives a command the flags that say how traces are read.
func (a *app) newInput(cmd *cobra.Command) *input {
	in := &input{app: a}
	cmd.Flags().Func("trace-device",
		"read the device with this `index` in the trace (default: one that ran out of memory, or else the busiest)",
		func(text string) error {
			index, err := strconv.Atoi(text)
			if err != nil || index < 0 {
				return errors.New("want a device's index, such as 0")
			}
			in.device = &index
			return nil
		})
	return in
}

// paths returns the files that a command was given or, if none, standard input.
func (in *input) paths(args []string) ([]string, error) {
	switch {
	case len(args) > 0:
		return args, nil
	case isTerminal(in.stdin):
		return nil, usageError("name a trace file, or pipe one in")
	}
	return []string{standardStream}, nil
}

// pathFor returns the one file of a command that makes out from it.
func (in *input) pathFor(out *outputFile, args []string) (string, error) {
	paths, err := in.paths(args)
	if err != nil {
		return "", err
	}
	info := fileBehind(in.stdin)
	if paths[0] != standardStream {
		info, _ = os.Stat(paths[0]) // reading it will say what is wrong
	}
	return paths[0], out.check(info)
}

// each reads one trace after another and hands it to use. A file that cannot be read does not stop the others.
func (in *input) each(ctx context.Context, paths []string, use func(*trace.Trace) error) error {
	if i := slices.Index(paths, standardStream); i >= 0 && slices.Contains(paths[i+1:], standardStream) {
		return errStdinTwice
	}
	for _, path := range paths {
		t, err := in.read(ctx, path)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			in.fail(err)
		} else if err := use(t); err != nil {
			return err
		}
	}
	return nil
}

// readFile gives parse a file or standard input, with its name for messages. It returns when ctx ends, even if the file
// is a pipe that is silent.
func readFile[T any](
	ctx context.Context, a *app, path string, parse func(name string, source io.Reader) (*T, error),
) (*T, error) {
	var content *T
	done := make(chan error, 1)
	go func() {
		name, source := "stdin", a.stdin
		if path != standardStream {
			file, err := os.Open(path)
			if err != nil {
				done <- err
				return
			}
			defer file.Close()
			name, source = path, file
		}
		var err error
		content, err = parse(name, source)
		done <- err
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case err := <-done:
		return content, err
	}
}

// read reads one trace and reports its warnings.
func (in *input) read(ctx context.Context, path string) (*trace.Trace, error) {
	t, err := readFile(ctx, in.app, path, func(name string, source io.Reader) (*trace.Trace, error) {
		return in.parse(ctx, name, source)
	})
	if err != nil {
		return nil, err
	}
	for _, warning := range t.Warnings {
		in.note(fmt.Sprintf("warning: %s: %s", plain(t.Name), plain(warning)))
	}
	if in.device == nil && len(t.Devices) > 1 {
		in.note(fmt.Sprintf("%s has devices %v; taking %d (--trace-device picks another)",
			plain(t.Name), t.Devices, t.Device))
	}
	return t, nil
}

func (in *input) parse(ctx context.Context, name string, source io.Reader) (*trace.Trace, error) {
	var total int64
	if info := fileBehind(source); info != nil && info.Mode().IsRegular() {
		total = info.Size()
	}
	return trace.Read(ctx, source, trace.ReadOptions{Name: name, Device: in.device, Progress: func(read int64) {
		in.progress.show(func() string {
			if total == 0 {
				return "reading: " + size(read)
			}
			return fmt.Sprintf("reading: %d%% of %s", 100*read/total, size(total))
		})
	}})
}
