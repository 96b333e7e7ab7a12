package main

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

const testMemory = 8 << 20

var testTenants = []string{"a", "b", "c", "d"}

func startServer(t *testing.T, dev *mr.Device) *server {
	s, err := newServer(dev, testMemory, time.Hour, testTenants...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s
}

func answer(ctx context.Context, s *server, tenant string, size int) int {
	w, body := httptest.NewRecorder(), bytes.NewReader(make([]byte, size))
	s.routes().ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodPost, "/infer/"+tenant, body))
	return w.Code
}

// answerAfterQueueing ends the request once it has to wait.
func answerAfterQueueing(t *testing.T, s *server, tenant string, size int) int {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() {
		for s.all.Stats().Waiting == 0 && ctx.Err() == nil {
			runtime.Gosched()
		}
		cancel()
	}()
	return answer(ctx, s, tenant, size)
}

func TestStatusSaysWhoIsShortOfMemory(t *testing.T) {
	devs, gpu := mrtest.Devices(t, sim.Config{Capacity: testMemory})
	s := startServer(t, devs[0])
	assert.Equal(t, http.StatusOK, answer(t.Context(), s, "a", 0))
	assert.Equal(t, http.StatusNotFound, answer(t.Context(), s, "nobody", 1))
	assert.Equal(t, http.StatusBadRequest, answer(t.Context(), s, "a", maxInput+1))
	assert.Equal(t, http.StatusRequestEntityTooLarge, answer(t.Context(), s, "a", maxInput))

	busy, err := s.tenants["a"].Reserve(t.Context(), s.tenants["a"].Stats().Limit)
	require.NoError(t, err)
	assert.Equal(t, http.StatusTooManyRequests, answerAfterQueueing(t, s, "a", 1))
	assert.Equal(t, http.StatusServiceUnavailable, answerAfterQueueing(t, s, "b", 40<<10), "the server's budget")
	assert.Equal(t, http.StatusOK, answer(t.Context(), s, "b", 1<<10))
	require.NoError(t, busy.Close())

	hog, err := mr.Make[byte](s.pool, testMemory-4096, nil)
	require.NoError(t, err)
	assert.Equal(t, http.StatusServiceUnavailable, answer(t.Context(), s, "b", 1<<10), "the pool")
	require.NoError(t, hog.Free())

	mend := gpu.Inject(sim.Fault{Lost: true})
	assert.Equal(t, http.StatusInternalServerError, answer(t.Context(), s, "b", 1))
	mend()
	assert.Zero(t, s.all.Stats().Live)
}

func TestRunServesUntilItIsStopped(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var out strings.Builder
	ended := make(chan error)
	go func() { ended <- run(ctx, "sim", listener, &out) }()

	response, err := http.Post("http://"+listener.Addr().String()+"/infer/acme", "", strings.NewReader("hello"))
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	assert.Equal(t, "hello", string(body))
	stop()
	require.NoError(t, <-ended)
	assert.Contains(t, out.String(), "serving sim:0")
	assert.ErrorIs(t, run(ctx, "sim:9", listener, &out), mr.ErrNoDevice)
}
