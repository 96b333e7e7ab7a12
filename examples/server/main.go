// Command server is an HTTP inference server whose tenants share one GPU.
//
//	go run ./examples/server
//	curl --data hello localhost:8080/infer/acme
//
// Each request waits its turn for all the memory that it needs, works on a stream of its own, and frees everything in
// one call however it ends. A tenant over its budget gets 429, and a full server 503.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	"github.com/gpumr/gpumr/mr"
	_ "github.com/gpumr/gpumr/mr/driver/all"
)

func main() {
	spec := flag.String("device", "gpu,sim", "the device to use")
	addr := flag.String("listen", "localhost:8080", "the address to serve on")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	listener, err := net.Listen("tcp", *addr)
	if err == nil {
		err = run(ctx, *spec, listener, os.Stdout)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// run serves until ctx ends.
func run(ctx context.Context, spec string, listener net.Listener, out io.Writer) (err error) {
	defer listener.Close()
	dev, err := mr.Open(spec)
	if err != nil {
		return err
	}
	defer dev.Close()
	s, err := newServer(dev, 256<<20, time.Second, "acme", "globex", "initech")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Close()) }()

	fmt.Fprintf(out, "serving %v on %v\n", dev, listener.Addr())
	web := &http.Server{Handler: s.routes(), ReadTimeout: 10 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- web.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	return errors.Join(err, web.Shutdown(context.Background()))
}
