package main

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpumr/gpumr/internal/atomicfile"
	"github.com/gpumr/gpumr/mr/trace"
)

func (a *app) convertCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "convert [FILE] -o OUT",
		Short: "Write a trace as an RMM log or a PyTorch snapshot",
		Long: `Write a trace as an RMM log or a PyTorch memory snapshot. With no FILE, read
standard input.

The name of OUT gives the format: .csv for a log, .pickle or .pkl for a
snapshot, and .gz after either to compress it. OUT appears whole or not at all.`,
		Example: `  gpumr convert rmm.csv -o snapshot.pickle
  gpumr convert profile.json -o rmm.csv.gz
  gpumr convert snapshot.pickle --to rmm -o - | head`,
		Args: cobra.MaximumNArgs(1),
	}
	in := a.newInput(cmd)
	output := cmd.Flags().StringP("output", "o", "", "the `file` to write, or - for standard output")
	to := cmd.Flags().String("to", "", "the `format` to write, rmm or snapshot (default: by the name of OUT)")
	offer(cmd, "to", string(trace.RMMLog), string(trace.PyTorchSnapshot))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		paths, err := in.paths(args)
		if err == nil {
			err = checkOutput(paths[0], *output)
		}
		if err != nil {
			return err
		}
		name, zipped := strings.CutSuffix(strings.ToLower(*output), ".gz")
		format, err := outputFormat(*to, filepath.Ext(name))
		if err != nil {
			return err
		}
		if *output == standardStream && format == trace.PyTorchSnapshot && isTerminal(a.stdout) {
			return usageError("a snapshot is binary: write it to a file or a pipe")
		}
		ctx := cmd.Context()
		t, err := in.read(ctx, paths[0])
		if err != nil {
			return err
		}
		return a.writeOutput(ctx, *output, func(w io.Writer) error {
			if !zipped {
				return t.Write(ctx, w, format)
			}
			packer := gzip.NewWriter(w)
			return errors.Join(t.Write(ctx, packer, format), packer.Close())
		})
	}
	return cmd
}

func outputFormat(to, extension string) (trace.Format, error) {
	switch format := trace.Format(to); {
	case format == trace.RMMLog || format == trace.PyTorchSnapshot:
		return format, nil
	case to != "":
		return "", usageError(fmt.Sprintf("cannot write the format %q; try rmm or snapshot", to))
	case extension == ".csv":
		return trace.RMMLog, nil
	case extension == ".pickle" || extension == ".pkl":
		return trace.PyTorchSnapshot, nil
	}
	return "", usageError("say which format to write: end the output's name in .csv or .pickle, or use --to")
}

// checkOutput refuses to replace the input, since no output keeps all that was in it.
func checkOutput(input, output string) error {
	if output == "" {
		return usageError("name the file to write with -o")
	}
	from, _ := os.Stat(input)
	if to, err := os.Stat(output); err == nil && output != standardStream && os.SameFile(from, to) {
		return usageError(fmt.Sprintf("%q is the input; write to another file", output))
	}
	return nil
}

// writeOutput writes to standard output, or to a file that appears whole or not at all.
func (a *app) writeOutput(ctx context.Context, path string, write func(io.Writer) error) error {
	if path == standardStream {
		a.progress.clear()
		return write(a.stdout)
	}
	return atomicfile.Write(ctx, path, func(w io.Writer) error {
		return write(&meter{to: w, progress: a.progress})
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
