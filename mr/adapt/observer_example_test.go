package adapt_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/host"
)

func ExampleObserve() {
	upstream := host.New()

	r := adapt.Observe(upstream)
	detach := r.Attach(adapt.SinkFunc(func(record mr.Record) {
		fmt.Println(record.Action, record.Layout.Size, record.Label)
	}))
	defer detach()

	buf, err := mr.Make[byte](r.Label("tenant").Label("prompt"), 4096, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer buf.Free()
	// Output:
	// allocate 4096 tenant/prompt
	// free 4096 tenant/prompt
}

func ExampleTracker() {
	upstream := host.New()

	var tracker adapt.Tracker
	r := adapt.Observe(upstream, &tracker)
	defer func() {
		if err := tracker.Leaks(); err != nil {
			log.Print(err)
		}
	}()

	buf, err := mr.Make[byte](r, 4096, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer buf.Free()
	block := tracker.Live()[0]
	fmt.Println(block.Layout.Size, block.Stack.Frames()[0].Function)
	// Output: 4096 github.com/gpumr/gpumr/mr/adapt_test.ExampleTracker
}

func ExampleCounter_Measure() {
	r := adapt.Count(host.New())
	stop := r.Measure()
	for range 3 {
		scratch, err := mr.Make[float64](r, 1000, nil)
		if err = errors.Join(err, scratch.Free()); err != nil {
			log.Fatal(err)
		}
	}
	live := stop().Live
	fmt.Println(live.Peak, "at most,", live.Added, "in all")
	// Output: 8000 at most, 24000 in all
}

func ExampleInject() {
	r := adapt.Inject(host.New(), adapt.Faults{Allocate: func(_ int, l mr.Layout) error {
		if l.Size > 1<<20 {
			return mr.ErrOutOfMemory
		}
		return nil
	}})
	_, err := mr.Make[byte](r, 2<<20, nil)
	fmt.Println(errors.Is(err, mr.ErrOutOfMemory))
	// Output: true
}
