package main

import (
	"cmp"
	"compress/gzip"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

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
	out := a.newOutputFile(cmd)
	to := cmd.Flags().String("to", "", "the `format` to write, rmm or snapshot (default: by the name of OUT)")
	completeFlag(cmd, "to", string(trace.RMMLog), string(trace.PyTorchSnapshot))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		path, err := in.pathFor(out, args)
		if err != nil {
			return err
		}
		name, zipped := strings.CutSuffix(strings.ToLower(out.path), ".gz")
		format, err := outputFormat(*to, filepath.Ext(name))
		if err != nil {
			return err
		}
		if out.path == standardStream && format == trace.PyTorchSnapshot && isTerminal(a.stdout) {
			return usageError("a snapshot is binary: write it to a file or a pipe")
		}
		ctx := cmd.Context()
		t, err := in.read(ctx, path)
		if err != nil {
			return err
		}
		return out.write(ctx, func(w io.Writer) error {
			if !zipped {
				return t.Write(ctx, w, format)
			}
			packer := gzip.NewWriter(w)
			return cmp.Or(t.Write(ctx, packer, format), packer.Close())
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
