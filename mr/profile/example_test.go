package profile_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	_ "github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/profile"
)

func Example() {
	dev, err := mr.Open("sim")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	upstream := device.New(dev)

	prof := profile.New(profile.Options{})
	r := adapt.Observe(upstream, prof)

	mux := http.NewServeMux()
	mux.Handle("/debug/gpu/", profile.Handler(r))

	weights, err := mr.Make[float32](r.Label("model"), 64<<20, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer weights.Free()

	response := httptest.NewRecorder()
	mux.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/debug/gpu/pprof", nil))
	fmt.Println(response.Result().Status, prof.Holders()[0].Bytes>>20, "MiB in use")
	// Output: 200 OK 256 MiB in use
}
