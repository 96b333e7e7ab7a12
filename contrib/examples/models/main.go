// Command models is an HTTP server of two models that do not fit on one GPU together.
//
//	go run ./examples/models # in contrib
//	curl --data hello localhost:8080/infer/chat
//	curl --data hello localhost:8080/infer/code
//	curl localhost:8080/metrics
//
// A request wakes its model, which puts the other to sleep once that is idle: "chat" into pinned memory, and "code" by
// dropping its weights, which are then read from their file again. model.go has the memory code.
//
// Any file will do as weights, and without one a model gets 32 MiB of noise. The simulator is given room for one model
// and its caches. On a real GPU, give files that each take more than half of it.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"time"

	"github.com/gpumr/gpumr/mr"
	_ "github.com/gpumr/gpumr/mr/driver/all"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

const noiseSize = 32 << 20

func main() {
	spec := flag.String("device", "gpu,sim", "the device to use")
	addr := flag.String("listen", "localhost:8080", "the address to serve on")
	chat := flag.String("chat", "", "the weights of the model that sleeps into pinned memory")
	code := flag.String("code", "", "the weights of the model that is dropped")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	listener, err := net.Listen("tcp", *addr)
	if err == nil {
		configs := []config{{name: "chat", path: *chat}, {name: "code", path: *code, drop: true}}
		err = run(ctx, *spec, configs, listener, os.Stdout)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// run serves until ctx ends.
func run(ctx context.Context, spec string, configs []config, listener net.Listener, out io.Writer) (err error) {
	defer listener.Close()
	dir, err := os.MkdirTemp("", "models")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	largest, err := findWeights(configs, dir)
	if err != nil {
		return err
	}
	dev, err := open(spec, largest)
	if err != nil {
		return err
	}
	defer dev.Close()
	s, err := newServer(dev, configs)
	defer func() { err = errors.Join(err, s.Close()) }()
	if err != nil {
		return err
	}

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

// findWeights writes a file in dir for each model that has none, and returns the size of the largest file.
func findWeights(configs []config, dir string) (largest int, err error) {
	for i := range configs {
		c := &configs[i]
		if c.path == "" {
			c.path = filepath.Join(dir, c.name)
			noise := make([]byte, noiseSize)
			_, _ = rand.Read(noise) // it never fails
			if err := os.WriteFile(c.path, noise, 0o600); err != nil {
				return 0, err
			}
		}
		info, err := os.Stat(c.path)
		if err != nil {
			return 0, err
		}
		largest = max(largest, int(info.Size()))
	}
	return largest, nil
}

// open opens a device. In place of the simulator's 80 GiB it returns one that is too small for two models.
func open(spec string, modelSize int) (*mr.Device, error) {
	dev, err := mr.Open(spec)
	if err != nil || dev.Backend().Name() != "sim" {
		return dev, err
	}
	if err := dev.Close(); err != nil {
		return nil, err
	}
	return mr.OpenDriver(sim.New(sim.Config{Capacity: modelSize*17/16 + cacheBudget(modelSize) + 2*page}), 0)
}
