package main

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A load is a crowd of clients. Half belong to one tenant, and the last tenant's requests are the largest.
type load struct {
	t        *testing.T
	web      *httptest.Server
	clients  int
	outcomes [4]struct{ served, refused, cancelled atomic.Int64 } // by tenant
}

func (l *load) send(requests int, seed uint64) {
	var wg sync.WaitGroup
	for client := range l.clients {
		wg.Go(func() {
			random, tenant := rand.New(rand.NewPCG(seed, uint64(client))), max(0, client%6-2)
			for i := client; i < requests; i += l.clients {
				size := 1 + random.IntN(4<<10)
				if tenant == len(testTenants)-1 {
					size *= 4
				}
				l.ask(tenant, bytes.Repeat([]byte{byte(i)}, size), i%5 == 0)
			}
		})
	}
	wg.Wait()
}

func (l *load) ask(tenant int, input []byte, hangUp bool) {
	ctx, cancel := context.WithCancel(l.t.Context())
	defer cancel()
	if hangUp {
		ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) {
			time.AfterFunc(time.Duration(len(input))*time.Microsecond/4, cancel) // at various stages of its life
		}})
	}
	url := l.web.URL + "/infer/" + testTenants[tenant]
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(input))
	if !assert.NoError(l.t, err) {
		return
	}
	var output []byte
	response, err := l.web.Client().Do(request)
	if err == nil {
		defer response.Body.Close()
		output, err = io.ReadAll(response.Body)
	}
	switch outcome := &l.outcomes[tenant]; {
	case hangUp:
		outcome.cancelled.Add(1)
	case !assert.NoError(l.t, err):
	case response.StatusCode == http.StatusServiceUnavailable: // the pool was too fragmented
		outcome.refused.Add(1)
	case assert.True(l.t, bytes.Equal(input, output), "status %d: %.200q", response.StatusCode, output):
		outcome.served.Add(1)
	}
}

func heapInUse() int {
	runtime.GC()
	runtime.GC() // the second empties the pools of buffers
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// GPUMR_TEST_LOAD=1 chooses the full size.
func TestCrowdOnASmallDevice(t *testing.T) {
	requests, clients := 1500, 96
	if os.Getenv("GPUMR_TEST_LOAD") == "1" {
		requests, clients = 100_000, 256
	}
	s, gpu := startServer(t, time.Hour)
	l := &load{t: t, web: httptest.NewServer(s.routes()), clients: clients}
	defer l.web.Close()
	l.web.Client().Transport.(*http.Transport).MaxIdleConnsPerHost = clients

	// The server starts full, so that there is a queue however the goroutines are scheduled.
	floors := s.all.Stats().Used
	full, err := s.all.Reserve(t.Context(), s.all.Stats().Limit-floors)
	require.NoError(t, err)
	go func() {
		for s.all.Stats().Waiting == 0 {
			runtime.Gosched()
		}
		assert.NoError(t, full.Close())
	}()
	l.send(requests/5, 1)
	early := heapInUse()
	l.send(requests-requests/5, 2)
	l.web.Close()
	require.NoError(t, s.dev.Synchronize(t.Context()))
	require.NoError(t, s.pool.Trim(t.Context(), 0)) // the simulated device's bytes are on the heap too
	late := heapInUse()

	for i, name := range testTenants {
		stats, outcome := s.tenants[name].Stats(), &l.outcomes[i]
		served, refused := outcome.served.Load(), outcome.refused.Load()
		t.Logf("%s: %d served, %d refused, %d hung up; %+v", name, served, refused, outcome.cancelled.Load(), stats)
		assert.Greater(t, served, refused, "tenant %s starved", name)
		assert.LessOrEqual(t, stats.Peak, stats.Limit)
		assert.Zero(t, stats.Used+stats.Waiting)
	}
	t.Logf("heap: %d bytes after a fifth, %d at the end", early, late)
	assert.Equal(t, floors, s.all.Stats().Used)
	assert.LessOrEqual(t, s.pool.Stats().Allocated.Peak, s.all.Stats().Limit)
	assert.Zero(t, s.pool.Stats().Blocks.Current)
	assert.Zero(t, gpu.Live().Streams)
	assert.Less(t, late, early+1<<20)
}
