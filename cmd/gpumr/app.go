package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// The exit statuses.
const (
	exitFailure     = 1
	exitUsage       = 2
	exitInterrupted = 130
)

// An app is one run of the command.
type app struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	progress       *progress
	started        bool // the command line was understood
	failed         bool
}

func newApp(stdin io.Reader, stdout, stderr io.Writer) *app {
	return &app{stdin: stdin, stdout: stdout, stderr: stderr, progress: newProgress(stderr)}
}

// run runs a command line and returns the exit status.
func (a *app) run(ctx context.Context, args []string) int {
	root := a.rootCommand()
	root.SetArgs(append([]string{}, args...)) // nil would mean os.Args
	cmd, err := root.ExecuteContextC(ctx)
	a.progress.clear()
	_, misused := errors.AsType[usageError](err)
	switch {
	case err != nil && ctx.Err() != nil:
		a.note("interrupted")
		return exitInterrupted
	case err != nil && (misused || !a.started):
		a.fail(err)
		fmt.Fprintf(a.stderr, "Run '%s --help' for usage.\n", cmd.CommandPath())
		return exitUsage
	case err != nil:
		a.fail(err)
	}
	if a.failed {
		return exitFailure
	}
	return 0
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "gpumr",
		Short: "See where GPU memory went, and what would have fitted",
		Long: `See where GPU memory went, and what would have fitted.

A trace is an RMM log, a PyTorch memory snapshot or profiler trace, or a
minimalloc problem, plain or gzipped. The FILE "-" is standard input.`,
		Example: `  gpumr replay
  gpumr replay --min-capacity snapshot.pickle
  gpumr stats rmm.csv.gz`,
		Version:          version(),
		SilenceErrors:    true,
		SilenceUsage:     true,
		PersistentPreRun: func(*cobra.Command, []string) { a.started = true },
	}
	root.SetIn(a.stdin)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.AddCommand(a.devicesCommand(), a.replayCommand(), a.statsCommand(), a.convertCommand(), a.reportCommand())
	return root
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// A usageError is a fault in the command line that only the command itself can see.
type usageError string

func (e usageError) Error() string { return string(e) }

// note writes a message to standard error.
func (a *app) note(message string) {
	a.progress.clear()
	fmt.Fprintln(a.stderr, "gpumr:", plainLines(message, "  "))
}

// fail reports an error, and has the command exit with a failure once it has done the rest of its work.
func (a *app) fail(err error) {
	a.failed = true
	a.note(err.Error())
}

// print writes finished text to standard output in one piece, so that an interrupt leaves no half of it.
func (a *app) print(text string) error {
	a.progress.clear()
	_, err := io.WriteString(a.stdout, text)
	return err
}

func printJSON[T replayLine | unfinishedLine | statsLine](a *app, line T) error {
	text, err := json.Marshal(line)
	if err != nil {
		return err
	}
	return a.print(string(text) + "\n")
}

// completeFlag has the shell complete a flag with a fixed list.
func completeFlag(cmd *cobra.Command, flag string, choices ...string) {
	// It fails only for a flag that does not exist, which the tests of completion would show.
	_ = cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
}
