// Gpumr lists GPUs, and reads, converts and replays traces of GPU allocations. Run it with --help, or see
// docs/command.md.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"

	_ "github.com/gpumr/gpumr/mr/driver/all"
)

const (
	// windDownTime is how long an interrupted command may take to finish a line of output and to close its device.
	windDownTime = time.Second
	// lastWordTime is how long it may then take to say that it was interrupted, since standard error can block too.
	lastWordTime = 100 * time.Millisecond
)

func main() {
	// Later signals are caught too. One that killed the process could leave a temporary file.
	ctx, _ := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	a := newApp(os.Stdin, os.Stdout, os.Stderr)
	context.AfterFunc(ctx, a.exitSoon)
	os.Exit(a.run(ctx, os.Args[1:]))
}

// exitSoon ends an interrupted process that does not end by itself, because it is blocked on a pipe or is in a call
// that ignores its context. Package atomicfile has removed any temporary file as soon as the context ended.
func (a *app) exitSoon() {
	time.Sleep(windDownTime)
	time.AfterFunc(lastWordTime, func() { os.Exit(exitInterrupted) })
	a.note("interrupted")
	os.Exit(exitInterrupted)
}
