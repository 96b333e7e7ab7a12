//go:build linux && cgo

package main

import (
	"compress/gzip"
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/internal/ctest"
	"github.com/gpumr/gpumr/contrib/internal/mlp"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
)

func listen(t *testing.T) (library string, listener net.Listener) {
	library = ctest.Packaged(t, "onnxruntime", "lib/libonnxruntime.so")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return library, listener
}

// request posts the body, or gets the page if that is empty.
func request(t *testing.T, url, body string) (status int, answer string) {
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	response, err := http.DefaultClient.Do(must.Get(http.NewRequest(method, url, strings.NewReader(body))))
	if !assert.NoError(t, err) {
		return 0, ""
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	assert.NoError(t, err)
	return response.StatusCode, string(text)
}

func batchOf(rows int) string {
	row := "[" + strings.Repeat("1,", mlp.InputWidth-1) + "2]"
	return "[" + strings.Repeat(row+",", rows-1) + row + "]"
}

func TestTheServerRefusesWhatIsOverBudgetAndGoesOn(t *testing.T) {
	library, listener := listen(t)
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan error, 1)
	go func() { stopped <- run(ctx, library, 12<<20, listener, io.Discard) }()
	url := "http://" + listener.Addr().String()
	defer func() {
		http.DefaultClient.CloseIdleConnections()
		stop()
		assert.NoError(t, <-stopped, "a leak is reported here")
	}()

	status, want := request(t, url+"/infer", batchOf(3))
	require.Equal(t, http.StatusOK, status, want)
	var scores [][]float32
	require.NoError(t, json.Unmarshal([]byte(want), &scores))
	require.Len(t, scores, 3)
	require.Len(t, scores[2], mlp.OutputWidth)

	status, answer := request(t, url+"/infer", batchOf(7000))
	assert.Equal(t, http.StatusServiceUnavailable, status)
	assert.Contains(t, answer, `budget "inference"`)
	var clients sync.WaitGroup
	for range 8 {
		clients.Go(func() {
			_, answer := request(t, url+"/infer", batchOf(3))
			assert.Equal(t, want, answer)
		})
	}
	clients.Wait()
	for _, bad := range []string{"[]", "[[1]]", "rows"} {
		status, _ = request(t, url+"/infer", bad)
		assert.Equal(t, http.StatusBadRequest, status)
	}

	_, metrics := request(t, url+"/metrics", "")
	assert.Contains(t, metrics, `gpumr_budget_refusals_total{budget="inference"} 2`+"\n", "one for each try")
	assert.Regexp(t, `gpumr_pool_live_bytes{pool="host"} 4\.\d+e\+06`, metrics)
	for range 10 { // enough bytes that the profile cannot fail to sample some
		status, _ = request(t, url+"/infer", batchOf(300))
		require.Equal(t, http.StatusOK, status)
	}
	_, packed := request(t, url+"/debug/gpumr/pprof", "")
	profile, err := gzip.NewReader(strings.NewReader(packed))
	require.NoError(t, err)
	names, err := io.ReadAll(profile)
	require.NoError(t, err)
	assert.Contains(t, string(names), "(*DynamicAdvancedSession).Run")
}

func TestAModelThatIsOverBudgetIsAnError(t *testing.T) {
	library, listener := listen(t)
	assert.ErrorIs(t, run(t.Context(), library, 1<<19, listener, io.Discard), mr.ErrOutOfMemory)
}
