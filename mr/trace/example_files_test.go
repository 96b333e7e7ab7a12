package trace_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/gpumr/gpumr/mr/trace"
)

func ExampleRead() {
	file, err := os.Open("testdata/written.pickle")
	if err != nil {
		log.Fatal(err)
	}
	defer file.Close()

	t, err := trace.Read(context.Background(), file, trace.ReadOptions{Name: file.Name()})
	if err != nil {
		log.Fatal(err)
	}
	s := t.Summary()
	fmt.Printf("%s of device %d: %d allocations, %d bytes at the peak\n", t.Format, t.Device, s.Allocations, s.PeakLive)
	// Output: snapshot of device 1: 4 allocations, 4100 bytes at the peak
}

func ExampleTrace_Write() {
	ctx := context.Background()
	t, err := trace.Read(ctx, strings.NewReader("id,lower,upper,size\na,0,3,4096\nb,1,2,100\n"), trace.ReadOptions{})
	if err != nil {
		log.Fatal(err)
	}
	if err := t.Write(ctx, os.Stdout, trace.RMMLog); err != nil {
		log.Fatal(err)
	}
	// Output:
	// Thread,Time,Action,Pointer,Size,Stream
	// 0,00:00:00.000000,allocate,0x100000000,4096,0x0
	// 0,00:00:00.000001,allocate,0x100001000,100,0x0
	// 0,00:00:00.000002,free,0x100001000,100,0x0
	// 0,00:00:00.000003,free,0x100000000,4096,0x0
}
