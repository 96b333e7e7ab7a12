package main

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/pool"
)

const (
	maxInput  = 1 << 20
	expansion = 64 // the model's activations are this many times its input
)

type server struct {
	dev      *mr.Device
	pool     *pool.Pool[device.Ptr]
	all      *adapt.Budget
	tenants  map[string]*adapt.Budget
	patience time.Duration // how long a request may queue
}

// newServer shares out memory bytes of a device. A quarter is slack for fragmentation. Of the rest, a tenant may use
// up to half, and is sure of an equal share of one quarter.
func newServer(dev *mr.Device, memory int, patience time.Duration, tenants ...string) (s *server, err error) {
	s = &server{dev: dev, tenants: map[string]*adapt.Budget{}, patience: patience}
	shared := memory / 4 * 3
	// Counting pending bytes keeps a tenant from filling the pool with cancelled requests.
	if s.all, err = adapt.NewBudget(shared, adapt.BudgetOptions{Name: "server", CountPending: true}); err != nil {
		return nil, err
	}
	for _, name := range tenants {
		opts := adapt.BudgetOptions{Name: name, Parent: s.all, Floor: shared / 4 / len(tenants)}
		if s.tenants[name], err = adapt.NewBudget(shared/2, opts); err != nil {
			return nil, err
		}
	}
	s.pool, err = pool.New(device.New(dev), pool.Options{InitialSize: memory, MaxSize: memory})
	return s, err
}

func (s *server) Close() error { return errors.Join(s.all.Close(), s.pool.Close()) }

func (s *server) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /infer/{tenant}", s.handle)
	return mux
}

func (s *server) handle(w http.ResponseWriter, r *http.Request) {
	tenant, known := s.tenants[r.PathValue("tenant")]
	if !known {
		http.Error(w, "unknown tenant", http.StatusNotFound)
		return
	}
	data, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxInput))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if err := s.infer(r.Context(), tenant, data); err != nil {
		http.Error(w, err.Error(), status(err, tenant))
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	_, _ = w.Write(data) // the client may have gone
}

func status(err error, tenant *adapt.Budget) int {
	over, overBudget := errors.AsType[*adapt.BudgetError](err)
	switch {
	case overBudget && over.TooLarge:
		return http.StatusRequestEntityTooLarge
	case overBudget && over.Budget == tenant:
		return http.StatusTooManyRequests
	case overBudget || errors.Is(err, mr.ErrOutOfMemory):
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError // for mr.ErrDeviceLost, only a restart helps
}

// infer replaces data with the model's answer.
func (s *server) infer(ctx context.Context, tenant *adapt.Budget, data []byte) error {
	queueing, cancel := context.WithTimeout(ctx, s.patience)
	defer cancel()
	request, err := tenant.Reserve(queueing, len(data), expansion*len(data))
	if err != nil {
		return err
	}
	defer request.Close()
	stream, err := s.dev.NewStream()
	if err != nil {
		return err
	}
	defer stream.Close()
	scope := adapt.NewScope(adapt.Zero(adapt.Charge(s.pool, request)), stream)
	defer scope.End()

	input, err := mr.MakeContext[byte](ctx, scope, len(data), stream)
	if err != nil {
		return err
	}
	activations, err := mr.MakeContext[byte](ctx, scope, expansion*len(data), stream)
	if err != nil {
		return err
	}
	output, err := activations.Slice(activations.Len()-len(data), activations.Len())
	if err != nil {
		return err
	}
	if err := input.Upload(ctx, data, stream); err != nil {
		return err
	}
	// A real model launches its kernels on stream.Handle() here. This one answers with its input.
	if err := mr.Copy(output, input, stream); err != nil {
		return err
	}
	return output.Download(ctx, data, stream)
}
