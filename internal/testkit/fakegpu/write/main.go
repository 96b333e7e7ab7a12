// Write writes a fake driver library to a file, for programs that are not Go tests:
//
//	go run ./internal/testkit/fakegpu/write cuda /tmp/libfakecuda.so
//	GPUMR_CUDA_LIBRARY=/tmp/libfakecuda.so go run ./cmd/gpumr devices
package main

import (
	"log"
	"os"

	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: write cuda|hip FILE")
	}
	if err := fakegpu.Flavour(os.Args[1]).WriteFile(os.Args[2]); err != nil {
		log.Fatal(err)
	}
}
