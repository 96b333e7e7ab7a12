package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpumr/gpumr/contrib/prommr"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

const maxPrompt = 4 << 10

type server struct {
	manager  *models.Manager
	pinned   *pool.Pool[pinned.Ptr] // for backups, and for the rings that weights are loaded through
	models   map[string]*model
	registry *prometheus.Registry
}

// newServer loads nothing: a model's first request does. Close the result even after an error.
func newServer(dev *mr.Device, configs []config) (s *server, err error) {
	s = &server{models: map[string]*model{}, registry: prometheus.NewRegistry()}
	if s.pinned, err = pool.New(pinned.New(dev), pool.Options{IdleTimeout: time.Minute}); err != nil {
		return s, err
	}
	if s.manager, err = models.New(dev); err != nil {
		return s, err
	}
	for _, c := range configs {
		m := &model{pinned: s.pinned}
		s.models[c.name] = m
		if err := m.open(dev, s.manager, c); err != nil {
			return s, fmt.Errorf("model %q: %w", c.name, err)
		}
		s.registry.MustRegister(
			prommr.NewModelCollector(m.shared),
			prommr.NewPoolCollector(c.name, m.pool),
			prommr.NewBudgetCollector(c.name, m.caches),
		)
	}
	return s, s.registry.Register(prommr.NewPoolCollector("pinned", s.pinned))
}

func (s *server) Close() (err error) {
	if s.manager != nil {
		err = s.manager.Close()
	}
	for _, m := range s.models {
		err = errors.Join(err, m.Close())
	}
	if s.pinned != nil {
		err = errors.Join(err, s.pinned.Close())
	}
	return err
}

func (s *server) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /infer/{model}", s.handle)
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.registry, promhttp.HandlerOpts{}))
	return mux
}

func (s *server) handle(w http.ResponseWriter, r *http.Request) {
	m, known := s.models[r.PathValue("model")]
	if !known {
		http.Error(w, "unknown model", http.StatusNotFound)
		return
	}
	prompt, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxPrompt))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	answer, err := m.infer(r.Context(), prompt)
	switch {
	case err == nil:
		fmt.Fprintf(w, "%08x\n", answer)
	case errors.Is(err, errLongPrompt):
		http.Error(w, err.Error(), http.StatusRequestEntityTooLarge)
	case errors.Is(err, mr.ErrOutOfMemory):
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	default:
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}
