// Gpumr lists GPUs, and reads, converts and replays traces of GPU allocations. Run it with --help, or see
// docs/command.md.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	_ "github.com/gpumr/gpumr/mr/driver/all"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills at once
	os.Exit(newApp(os.Stdin, os.Stdout, os.Stderr).run(ctx, os.Args[1:]))
}
