package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

// A load is a crowd of clients. Half belong to one tenant, and the last tenant's requests are the largest.
type load struct {
	t       *testing.T
	server  *server
	url     string
	clients int

	// These are apart, so that a late hang-up breaks no other request's connection.
	patient, impatient http.Client

	outcomes [4]struct{ served, refused, cancelled atomic.Int64 } // by tenant
}

// send returns when the server has finished with every request and connection.
func (l *load) send(requests int, seed uint64) {
	web := httptest.NewServer(l.server.routes())
	defer web.Close()
	l.url = web.URL
	for _, client := range []*http.Client{&l.patient, &l.impatient} {
		client.Transport = &http.Transport{MaxIdleConnsPerHost: l.clients}
		defer client.CloseIdleConnections()
	}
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
	client := &l.patient
	if hangUp {
		client = &l.impatient
		ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) {
			time.AfterFunc(time.Duration(len(input))*time.Microsecond/4, cancel) // at various stages of its life
		}})
	}
	url := l.url + "/infer/" + testTenants[tenant]
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(input))
	if !assert.NoError(l.t, err) {
		return
	}
	var output []byte
	response, err := client.Do(request)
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

func (l *load) heapInUse() int {
	// The simulated device's bytes are on the heap too, unless they are all alike.
	require.NoError(l.t, l.server.dev.Synchronize(l.t.Context()))
	whole, err := mr.Make[byte](l.server.pool, testMemory, nil)
	require.NoError(l.t, err)
	require.NoError(l.t, errors.Join(whole.Fill(0, nil), whole.Free()))
	l.server.pool.ResetStats(mr.Peaks)
	runtime.GC()
	runtime.GC() // the second empties the pools of buffers
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestCrowdOnASmallDevice(t *testing.T) {
	config := sim.Config{Capacity: testMemory}
	t.Run("checked for races", func(t *testing.T) {
		devs, gpu := mrtest.Devices(t, config)
		serveCrowd(t, devs[0], gpu, 1500, 96)
	})
	if os.Getenv("GPUMR_TEST_LOAD") != "1" {
		return
	}
	// Call stacks for the race detector, and collecting so small a heap, would be a third of the work.
	t.Run("full size", func(t *testing.T) {
		defer debug.SetGCPercent(debug.SetGCPercent(800))
		gpu := sim.New(config)
		dev, err := mr.OpenDriver(gpu, 0)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, errors.Join(dev.Close(), gpu.Err(), gpu.Leaks())) })
		serveCrowd(t, dev, gpu, 100_000, 256)
	})
}

func serveCrowd(t *testing.T, dev *mr.Device, gpu *sim.GPU, requests, clients int) {
	s := startServer(t, dev)
	l := &load{t: t, server: s, clients: clients}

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
	round := func(requests int, seed uint64) (heap int) {
		l.send(requests, seed)
		assert.LessOrEqual(t, s.pool.Stats().Allocated.Peak, s.all.Stats().Limit)
		return l.heapInUse()
	}
	early, late := round(requests/5, 1), round(requests-requests/5, 2)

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
	assert.Zero(t, s.pool.Stats().Blocks.Current)
	assert.Zero(t, gpu.Live().Streams)
	assert.Less(t, late, early+1<<20)
}
