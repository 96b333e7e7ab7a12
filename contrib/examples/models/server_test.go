package main

import (
	"bytes"
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/internal/testkit/testgpu"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestMain(m *testing.M) { testgpu.Main(m) }

const (
	testWidth = 36 << 10
	testModel = vocabulary * testWidth // it takes 5 pages, and its caches 4
)

// writeWeights returns the two models, and the contents of their files by name.
func writeWeights(t *testing.T) ([]config, map[string][]byte) {
	configs, weights := []config{{name: "chat"}, {name: "code", drop: true}}, map[string][]byte{}
	for i := range configs {
		c := &configs[i]
		c.path, weights[c.name] = filepath.Join(t.TempDir(), c.name), make([]byte, testModel)
		_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(weights[c.name])
		require.NoError(t, os.WriteFile(c.path, weights[c.name], 0o600))
	}
	return configs, weights
}

// rightAnswer does on the CPU what the model does.
func rightAnswer(weights, prompt []byte) string {
	var cache []byte
	for _, token := range prompt {
		cache = append(append(cache, weights[int(token)*testWidth:][1:testWidth]...), weights[0])
	}
	return fmt.Sprintf("%08x\n", crc32.ChecksumIEEE(cache))
}

func send(ctx context.Context, client *http.Client, method, url string, body []byte) (int, string, error) {
	response, err := client.Do(must.Get(http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))))
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

// A countdown is a context that ends at the nth look at it. That cancels requests at every stage, with no timer.
type countdown struct {
	context.Context
	cancel func()
	looks  *atomic.Int64
}

func (c countdown) look() {
	if c.looks.Add(-1) == 0 {
		c.cancel()
	}
}

func (c countdown) Done() <-chan struct{} { c.look(); return c.Context.Done() }
func (c countdown) Err() error            { c.look(); return c.Context.Err() }

func withCountdown(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if looks, err := strconv.Atoi(r.URL.Query().Get("looks")); err == nil {
			ctx, cancel := context.WithCancel(r.Context())
			defer cancel()
			c := countdown{ctx, cancel, new(atomic.Int64)}
			c.looks.Store(int64(looks))
			r = r.WithContext(c)
		}
		next.ServeHTTP(w, r)
	})
}

func TestCrowd(t *testing.T) {
	requests := 120
	if os.Getenv("GPUMR_TEST_LOAD") == "1" {
		requests = 20_000
	}
	t.Run("one model fits", func(t *testing.T) { serveCrowd(t, 9*page, requests) })
	t.Run("both fit without their caches", func(t *testing.T) { serveCrowd(t, 10*page, requests) })
}

func serveCrowd(t *testing.T, capacity, requests int) {
	const clients = 24
	devs, gpu := mrtest.Devices(t, sim.Config{Capacity: capacity, FreeWaits: true})
	configs, weights := writeWeights(t)
	s, err := newServer(devs[0], configs)
	require.NoError(t, err)
	web := httptest.NewServer(withCountdown(s.routes()))
	// A late hang-up must break no other request's connection.
	patient := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: clients}}
	impatient := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

	var served, cancelled atomic.Int64
	ask := func(random *rand.Rand, name string, i int) {
		prompt := make([]byte, 1+random.IntN(8))
		if i%16 == 0 {
			prompt = make([]byte, page/testWidth+1) // its cache takes a second page
		}
		for j := range prompt {
			prompt[j] = byte(random.Uint32())
		}
		ctx, hangUp := context.WithCancel(t.Context())
		defer hangUp()
		client, url, mayFail := patient, web.URL+"/infer/"+name, i%5 < 2
		switch i % 5 {
		case 0:
			client = impatient
			ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
				WroteRequest: func(httptrace.WroteRequestInfo) { hangUp() },
			})
		case 1:
			url += fmt.Sprint("?looks=", 1+random.IntN(4*len(prompt)+16))
		}
		status, text, err := send(ctx, client, http.MethodPost, url, prompt)
		switch {
		case mayFail && status != http.StatusOK:
			assert.Contains(t, fmt.Sprint(text, err), context.Canceled.Error())
			cancelled.Add(1)
		case mayFail && err != nil: // it hung up on the answer
		case assert.NoError(t, err) && assert.Equal(t, rightAnswer(weights[name], prompt), text):
			served.Add(1)
		}
	}
	var wg sync.WaitGroup
	for client := range clients {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(client)))
			for i := client; i < requests; i += clients {
				ask(random, configs[random.IntN(2)].name, i)
			}
		})
	}
	wg.Wait()
	for i := range 4 { // so each model sleeps and wakes, however the crowd was scheduled
		ask(rand.New(rand.NewPCG(2, uint64(i))), configs[i%2].name, 2)
	}
	_, metrics, err := send(t.Context(), patient, http.MethodGet, web.URL+"/metrics", nil)
	require.NoError(t, err)
	patient.CloseIdleConnections()
	web.Close()

	t.Logf("%d served, %d cancelled", served.Load(), cancelled.Load())
	assert.GreaterOrEqual(t, int(served.Load()), requests*3/5)
	assert.Greater(t, int(cancelled.Load()), requests/10)
	for name, m := range s.models {
		stats, budget := m.shared.Stats(), m.caches.Stats()
		t.Logf("%s: %+v", name, stats)
		assert.Positive(t, stats.Sleeps, name)
		assert.Positive(t, stats.Wakes, name)
		assert.Zero(t, stats.Holds+stats.Waiting+stats.Failures+budget.Used+budget.Waiting, name)
		assert.Equal(t, m.tensors.Size(), m.pool.Stats().Live.Current, name)
		assert.Regexp(t, `gpumr_model_sleeps_total\{model="`+name+`"\} [1-9]`, metrics)
	}
	assert.Equal(t, 1, s.models["chat"].shared.Stats().Loads)
	assert.Greater(t, s.models["code"].shared.Stats().Loads, 1)
	require.NoError(t, s.Close())
	assert.Zero(t, gpu.Used(0))
	assert.Zero(t, gpu.Live().HostBytes)
}

func TestTheCommandAnswersAndRefuses(t *testing.T) {
	configs, weights := writeWeights(t)
	listener := must.Get(net.Listen("tcp", "127.0.0.1:0"))
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- run(ctx, "sim", configs, listener, io.Discard) }()
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	expect := func(name, prompt string, status int, text string) {
		t.Helper()
		got, body, err := send(ctx, client, http.MethodPost, fmt.Sprintf("http://%v/infer/%s", listener.Addr(), name),
			[]byte(prompt))
		assert.NoError(t, err)
		assert.Equal(t, status, got)
		assert.Contains(t, body, text)
	}

	expect("chat", "hello", http.StatusOK, rightAnswer(weights["chat"], []byte("hello")))
	expect("chat", "", http.StatusOK, rightAnswer(nil, nil))
	expect("chat", strings.Repeat("x", 1000), http.StatusRequestEntityTooLarge, "chat")
	expect("poet", "hello", http.StatusNotFound, "unknown model")
	require.NoError(t, os.Truncate(configs[1].path, 1000))
	expect("code", "hello", http.StatusInternalServerError, "reading at offset 1000")
	require.NoError(t, os.WriteFile(configs[1].path, weights["code"], 0o600))
	expect("code", "hello", http.StatusOK, rightAnswer(weights["code"], []byte("hello")))
	stop()
	assert.NoError(t, <-ended)
}
