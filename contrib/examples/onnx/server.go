//go:build linux && cgo

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	ort "github.com/yalue/onnxruntime_go"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/contrib/internal/mlp"
	"github.com/gpumr/gpumr/contrib/onnxmr"
	"github.com/gpumr/gpumr/contrib/prommr"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/profile"
)

const maxRequest = 16 << 20

type server struct {
	pool    *pool.Pool[host.Ptr]
	budget  *adapt.Budget
	stack   mr.MemoryResource[host.Ptr]
	memory  *onnxmr.Allocator
	session *ort.DynamicAdvancedSession
}

// open loads the model. Close the server even after an error.
func (s *server) open(model []byte, limit int) (err error) {
	if s.pool, err = pool.New(host.New(), pool.Options{IdleTimeout: 10 * time.Second}); err != nil {
		return err
	}
	if s.budget, err = adapt.NewBudget(limit, adapt.BudgetOptions{Name: "inference"}); err != nil {
		return err
	}
	s.stack = adapt.Observe(adapt.Charge(s.pool, s.budget), profile.New(profile.Options{}))

	options, err := ort.NewSessionOptions()
	if err != nil {
		return err
	}
	defer options.Destroy()
	if s.memory, err = onnxmr.Use(s.stack, options, cmr.Options{WaitForRoom: time.Second}); err != nil {
		return err
	}
	inputs, outputs := []string{mlp.Input}, []string{mlp.Output}
	s.session, err = ort.NewDynamicAdvancedSessionWithONNXData(model, inputs, outputs, options)
	return s.memory.Explain(err)
}

func (s *server) Close() (err error) {
	if s.session != nil {
		err = s.session.Destroy()
	}
	if s.memory != nil {
		err = errors.Join(err, s.memory.Close())
	}
	if s.pool != nil {
		err = errors.Join(err, s.pool.Close())
	}
	return err
}

func (s *server) routes() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(prommr.NewPoolCollector("host", s.pool), prommr.NewBudgetCollector("inference", s.budget))
	mux := http.NewServeMux()
	mux.HandleFunc("POST /infer", s.handle)
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.Handle("GET /debug/gpumr/", profile.Handler(s.stack))
	return mux
}

func (s *server) handle(w http.ResponseWriter, r *http.Request) {
	var rows [][]float32
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequest)).Decode(&rows); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if len(rows) == 0 || slices.ContainsFunc(rows, func(row []float32) bool { return len(row) != mlp.InputWidth }) {
		http.Error(w, fmt.Sprintf("send one or more rows of %d numbers", mlp.InputWidth), http.StatusBadRequest)
		return
	}
	scores, err := s.infer(rows)
	if errors.Is(err, mr.ErrOutOfMemory) {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	var answer []byte
	if err == nil {
		answer, err = json.Marshal(scores) // this fails if huge features have made a score infinite
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, "%s\n", answer)
}

func (s *server) infer(rows [][]float32) ([][]float32, error) {
	input, err := ort.NewTensor(ort.NewShape(int64(len(rows)), mlp.InputWidth), slices.Concat(rows...))
	if err != nil {
		return nil, err
	}
	defer input.Destroy()
	outputs := []ort.Value{nil}
	if err := s.session.Run([]ort.Value{input}, outputs); err != nil {
		return nil, s.memory.Explain(err)
	}
	defer outputs[0].Destroy()
	return slices.Collect(slices.Chunk(outputs[0].(*ort.Tensor[float32]).GetData(), mlp.OutputWidth)), nil
}
