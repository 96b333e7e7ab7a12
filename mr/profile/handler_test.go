package profile_test

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"regexp"
	"testing"

	pprof "github.com/google/pprof/profile"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/host"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/profile"
	"github.com/gpumr/gpumr/mr/trace"
)

func request(ctx context.Context, r resource, method, page string) *httptest.ResponseRecorder {
	mux, response := http.NewServeMux(), httptest.NewRecorder()
	mux.Handle("/debug/gpu/", profile.Handler(r))
	mux.ServeHTTP(response, httptest.NewRequestWithContext(ctx, method, "/debug/gpu/"+page, nil))
	return response
}

func TestHandlerServesEachPage(t *testing.T) {
	history := &adapt.History{}
	o := adapt.Observe(newPool(t, pool.Options{}), history, &profile.Profile{})
	r := adapt.Limit(o, 1<<30)
	loadWeights(t, r)
	runSteps(t, r)
	other, err := mr.Make[byte](adapt.Observe(host.New(), history), 100, nil)
	require.NoError(t, err)
	defer other.Free()
	get := func(page string) *httptest.ResponseRecorder {
		response := request(t.Context(), r, http.MethodGet, page)
		require.Equal(t, http.StatusOK, response.Code, response.Body)
		return response
	}

	links := regexp.MustCompile(`href="(.*?)"`).FindAllStringSubmatch(get("").Body.String(), -1)
	assert.Len(t, links, 4)
	for _, link := range links {
		assert.NotEmpty(t, get(link[1]).Header().Get("Content-Type"))
	}

	parsed, err := pprof.Parse(get("pprof").Body)
	require.NoError(t, err)
	assert.Len(t, parsed.Sample, 2)

	assert.Contains(t, get("report.html").Body.String(), "loadWeights")

	var stats mr.Stats
	require.NoError(t, json.NewDecoder(get("stats").Body).Decode(&stats))
	assert.Equal(t, 192*mib, stats.Live.Current)

	read, err := trace.Read(t.Context(), get("snapshot.pickle").Body, trace.ReadOptions{})
	require.NoError(t, err)
	assert.Equal(t, 13, read.Summary().Allocations, "the other resource's block is left out")
	assert.EqualValues(t, 192*mib, read.Summary().FinalLive)
	assert.Contains(t, read.Frames[read.Stacks[read.Events[0].Stack][0]].Function, "loadWeights")
}

func TestASnapshotNeedsNoHistory(t *testing.T) {
	p := newPool(t, pool.Options{})
	assert.Equal(t, http.StatusOK, request(t.Context(), p, http.MethodGet, "snapshot.pickle").Code, "an empty pool")
	loadWeights(t, p)
	read, err := trace.Read(t.Context(), request(t.Context(), p, http.MethodGet, "snapshot.pickle").Body,
		trace.ReadOptions{})
	require.NoError(t, err)
	assert.EqualValues(t, 192*mib, read.Summary().FinalLive)
}

func TestHandlerSaysWhatIsMissing(t *testing.T) {
	for page, want := range map[string]string{
		"pprof": "no profile", "stats": "no statistics", "snapshot.pickle": "no history",
		"report.html": "no history", "heap": "try pprof",
	} {
		response := request(t.Context(), mr.MemoryResource[device.Ptr](nil), http.MethodGet, page)
		assert.Equal(t, http.StatusNotFound, response.Code, page)
		assert.Contains(t, response.Body.String(), want)
	}
	assert.Equal(t, http.StatusMethodNotAllowed, request(t.Context(), nil, http.MethodPost, "stats").Code)
}

func TestACancelledRequestGetsAnErrorAndNotHalfAFile(t *testing.T) {
	p := newPool(t, pool.Options{})
	loadWeights(t, p)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.Equal(t, http.StatusInternalServerError, request(ctx, p, http.MethodGet, "snapshot.pickle").Code)
}
