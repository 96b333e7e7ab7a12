package mrtest_test

import (
	"fmt"
	"log"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pool"
)

// A use after a free never reaches the driver, as the pool still owns the memory. The pool tells the simulator.
func Example_useAfterFree() {
	gpu := sim.New(sim.Config{Races: true})
	dev, err := mr.OpenDriver(gpu, 0)
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	p, _ := pool.New(device.New(dev), pool.Options{})
	defer p.Close()
	s, _ := dev.NewStream()

	buf, _ := mr.Make[byte](p, 100, s)
	stale := sim.RangeOf(buf.Ptr(), buf.Size())
	_ = buf.Free()
	_ = gpu.Launch(s.Handle(), sim.Kernel{Reads: []sim.Range{stale}})

	folderOrAddress := regexp.MustCompile(`\S*/| at 0x\w+`)
	fmt.Println(folderOrAddress.ReplaceAllString(gpu.Err().Error(), ""))
	// Output:
	// sim: use after free: 100 bytes are used at example_test.go:33
	// 	and were freed at example_test.go:32
}

func TestProducerFeedsConsumer(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	producer, consumer := mrtest.Stream(t, dev), mrtest.Stream(t, dev)
	p, err := pool.New(device.New(dev), pool.Options{})
	require.NoError(t, err)
	defer p.Close()

	buf, err := mr.Make[byte](p, 4, producer)
	require.NoError(t, err)
	defer buf.Free()
	require.NoError(t, gpu.Launch(producer.Handle(), sim.Kernel{
		Writes: []sim.Range{sim.RangeOf(buf.Ptr(), buf.Size())},
		Run:    func(_, writes [][]byte) { copy(writes[0], "ping") },
	}))
	require.NoError(t, consumer.WaitStream(producer)) // without this line, the test fails

	got := make([]byte, 4)
	require.NoError(t, buf.Download(t.Context(), got, consumer))
	require.Equal(t, "ping", string(got))
}

func TestPoolKeepsTheContract(t *testing.T) {
	type resource = mr.MemoryResource[device.Ptr]
	mrtest.Check(t, device.New, func(t testing.TB, upstream resource) resource {
		p, err := pool.New(upstream, pool.Options{})
		require.NoError(t, err)
		return p
	}, mrtest.Options{})
}
