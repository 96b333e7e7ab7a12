package main

import (
	"context"
	"log"
	"os"
)

func Example() {
	if err := run(context.Background(), "sim", os.Stdout); err != nil {
		log.Fatal(err)
	}
	// Output:
	// malloc of 2048 KiB
	// 100 buffers, whose last elements add up to 4950
	// free
}
