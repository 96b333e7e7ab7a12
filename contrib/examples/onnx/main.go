//go:build linux && cgo

// Command onnx is an HTTP server that runs a model in ONNX Runtime, under a budget. It needs no GPU.
//
//	go run ./examples/onnx -runtime /path/to/libonnxruntime.so # in contrib
//	curl --data "[[$(seq -s, 64)]]" localhost:8080/infer
//	curl localhost:8080/metrics
//	go tool pprof -sample_index alloc_space localhost:8080/debug/gpumr/pprof
//
// The model is a few layers of random weights, which turn each row of 64 features into 16 scores. A batch that does not
// fit in the budget gets the status 503, and the server goes on. server.go has the memory code.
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

	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumr/gpumr/contrib/internal/mlp"
)

func main() {
	library := flag.String("runtime", "libonnxruntime.so", "ONNX Runtime's shared library, of release 1.24 or later")
	addr := flag.String("listen", "localhost:8080", "the address to serve on")
	budget := flag.Int("budget", 64, "the MiB that weights and tensors may take")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	listener, err := net.Listen("tcp", *addr)
	if err == nil {
		err = run(ctx, *library, *budget<<20, listener, os.Stdout)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// run serves until ctx ends.
func run(ctx context.Context, library string, budget int, listener net.Listener, out io.Writer) (err error) {
	defer listener.Close()
	ort.SetSharedLibraryPath(library)
	if err := ort.InitializeEnvironment(); err != nil {
		return err
	}
	defer ort.DestroyEnvironment()
	s := new(server)
	defer func() { err = errors.Join(err, s.Close()) }()
	if err := s.open(mlp.Model(512, 512, 512), budget); err != nil {
		return err
	}

	fmt.Fprintf(out, "serving with ONNX Runtime %s on %v\n", ort.GetVersion(), listener.Addr())
	web := &http.Server{Handler: s.routes(), ReadTimeout: 10 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- web.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	return errors.Join(err, web.Shutdown(context.Background()))
}
