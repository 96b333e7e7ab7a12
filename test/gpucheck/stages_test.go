package gpucheck

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// A stage is a group of tests with a process of its own, so that a hang or a crash costs only that stage.
type stage struct {
	name     string
	limit    time.Duration
	tests    string // for -test.run
	measures bool   // it prints figures, and has nothing to prove
}

var stages = []stage{
	{name: "device", limit: 15 * time.Second, tests: "^TestDevice$"},
	{name: "driver", limit: 45 * time.Second, tests: "^TestDriver"},
	{name: "contract", limit: 40 * time.Second, tests: "^TestContract"},
	{name: "reuse", limit: 20 * time.Second, tests: "^TestReuse"},
	{name: "sharing", limit: 20 * time.Second, tests: "^TestSharing"},
	{name: "limits", limit: 35 * time.Second, tests: "^TestLimits"},
	{name: "elastic", limit: 25 * time.Second, tests: "^TestElastic"},
	{name: "prices", limit: 25 * time.Second, tests: "^TestPrices$"},
	{name: "peer", limit: 55 * time.Second, tests: "^TestPeer$", measures: true},
	{name: "timings", limit: 15 * time.Second, tests: "^$", measures: true},
}

// The exit statuses of the check.
const (
	exitFailed   = 1
	exitUsage    = 2
	exitUnproven = 3
)

// stageUnproven is the exit status of a stage that proved too little. A crash never gives it: C's abort gives 3 on
// Windows.
const stageUnproven = 77

const (
	outEnv        = "GPUCHECK_OUT"         // the folder for prices.csv
	needsProofEnv = "GPUCHECK_NEEDS_PROOF" // set for a stage that does not pass unless it proves something
)

// runStages is the program run: its arguments are a device, and the stages to run if not all.
func runStages(args []string) int {
	chosen, err := chooseStages(args)
	if err == nil && os.Getenv(outEnv) == "" {
		var folder string
		folder, err = os.MkdirTemp("", "gpucheck")
		err = errors.Join(err, os.Setenv(outEnv, folder))
		defer os.Remove(folder) // which fails, as it should, once the prices are in it
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%v\nusage: %s SPEC [STAGE...]    (such as cuda:0 or hip:1)\n", err, os.Args[0])
		return exitUsage
	}
	var failed, unproven []string
	for _, s := range chosen {
		fmt.Printf("\n##### %s\n", s.name)
		err := s.run(args[0])
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == stageUnproven {
			unproven = append(unproven, s.name)
		} else if err != nil {
			fmt.Printf("stage %s: %v\n", s.name, err)
			if failed = append(failed, s.name); s.name == "device" {
				break
			}
		} else if s.name == "prices" {
			fmt.Println("to use them: gpumr replay --device sim --prices", filepath.Join(os.Getenv(outEnv), "prices.csv"))
		}
	}
	return report(args, failed, unproven)
}

func chooseStages(args []string) (chosen []stage, err error) {
	if len(args) == 0 || args[0] == "" || args[0][0] == '-' {
		return nil, errors.New("no device is named")
	}
	if len(args) == 1 {
		return stages, nil
	}
	var names []string
	for _, s := range stages {
		names = append(names, s.name)
	}
	for _, name := range args[1:] {
		i := slices.Index(names, name)
		if i < 0 {
			return nil, fmt.Errorf("no stage %q: there are %s", name, strings.Join(names, ", "))
		}
		chosen = append(chosen, stages[i])
	}
	return chosen, nil
}

func (s stage) run(spec string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), s.limit)
	defer cancel()
	// The tests' own limit comes first, so that a hang prints its goroutines.
	cmd := exec.CommandContext(ctx, self, "-test.run="+s.tests, fmt.Sprint("-test.timeout=", s.limit-time.Second))
	if s.name == "timings" {
		cmd.Args = append(cmd.Args, "-test.bench=.", "-test.benchtime=100ms", "-test.count=3", "-test.benchmem")
	} else {
		cmd.Args = append(cmd.Args, "-test.v")
	}
	cmd.Stdout, cmd.Stderr, cmd.Env = os.Stdout, os.Stderr, append(os.Environ(), "GPUMR_DEVICE="+spec)
	if !s.measures {
		cmd.Env = append(cmd.Env, needsProofEnv+"=1")
	}
	if err = cmd.Run(); err != nil && ctx.Err() != nil {
		return fmt.Errorf("stopped at its limit of %v", s.limit)
	}
	return err
}

// report prints the last line, and returns the exit status.
func report(args, failed, unproven []string) int {
	fmt.Printf("\nGPU check on %s", args[0])
	if len(args) > 1 {
		fmt.Printf(", only %s,", strings.Join(args[1:], " and "))
	}
	notProved := strings.Join(unproven, " ")
	switch {
	case len(failed) > 0 && len(unproven) > 0:
		fmt.Printf(" FAILED: %s; not proved: %s\n", strings.Join(failed, " "), notProved)
	case len(failed) > 0:
		fmt.Printf(" FAILED: %s\n", strings.Join(failed, " "))
	case len(unproven) > 0:
		fmt.Printf(" INCOMPLETE; not proved: %s\n", notProved)
		return exitUnproven
	default:
		fmt.Println(" passed")
		return 0
	}
	return exitFailed
}
