// Command clibrary has a C library and Go share one pool and one limit.
//
//	go run ./examples/clibrary # in contrib
package main

/*
#cgo CFLAGS: -I${SRCDIR}/../../cmr
#include "gpumr.h"

// The library's side. A real one would launch its kernels between the two calls.
static int solve(gpumr_allocator memory, size_t workspace_size, uintptr_t stream) {
	void *workspace;
	int status = memory.allocate(memory.ctx, &workspace, workspace_size, (gpumr_stream)stream);
	return status ? status : memory.deallocate(memory.ctx, workspace, workspace_size, (gpumr_stream)stream);
}
*/
import "C"

import (
	"fmt"
	"io"
	"os"

	"github.com/gpumr/gpumr/contrib/cmr"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	_ "github.com/gpumr/gpumr/mr/driver/all"
	"github.com/gpumr/gpumr/mr/pool"
)

func main() { run("gpu,sim", os.Stdout) }

func run(spec string, out io.Writer) {
	dev := must.Get(mr.Open(spec))
	defer dev.Close()
	s := must.Get(dev.NewStream())
	p := must.Get(pool.New(device.New(dev), pool.Options{}))
	defer p.Close()
	r := adapt.Limit(p, 64<<20)
	matrix := must.Get(mr.Make[float64](r, 6<<20, s))
	defer matrix.Free()

	allocator := must.Get(cmr.New(r, cmr.Options{}))
	defer allocator.Close()
	must.Do(allocator.UseStream(s))
	memory := must.Get(cmr.Struct[C.gpumr_allocator](allocator))
	for _, size := range []C.size_t{8 << 20, 32 << 20} {
		if C.solve(memory, size, C.uintptr_t(s.Handle())) != C.GPUMR_OK {
			fmt.Fprintln(out, allocator.Err())
		}
	}
	fmt.Fprintln(out, "blocks served:", p.Stats().Blocks.Added)
}
