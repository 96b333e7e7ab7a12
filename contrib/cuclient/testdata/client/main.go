// Command client plays one scene in which gorgonia.org/cu and this library share a context, streams and memory.
// Both find the fake driver as libcuda.so.1. It fails if that saw a broken rule or a leak.
//
// Usage: client SCENE LIBRARY
package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/gpumr/gpumr/internal/testkit/fakegpu"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/cuda"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

var (
	ctx  = context.Background()
	fake *fakegpu.GPU
)

func main() {
	runtime.LockOSThread()
	fake = must.Get(fakegpu.Attach(os.Args[2]))
	map[string]func(){
		"their-context": theirContext, "their-stream": theirStream,
		"stream-zero": streamZero, "our-context": ourContext,
	}[os.Args[1]]()
	must.Do(fake.Check())
}

func check(f func() error) { must.Do(f()) }

// store has the binding launch a kernel that writes value to dst. It needs a current context.
func store(module cu.Module, dst cu.DevicePtr, value uint64, s cu.Stream) error {
	var zero uint64
	arguments := []unsafe.Pointer{
		unsafe.Pointer(&dst), unsafe.Pointer(&value), unsafe.Pointer(&zero), unsafe.Pointer(&zero),
	}
	return must.Get(module.Function("spin_then_store")).Launch(1, 1, 1, 1, 1, 1, 0, s, arguments)
}

// ptx is as much as the fake needs, which knows the kernel by its name.
const ptx = ".version 7.0 .entry spin_then_store"

func theirContext() {
	theirs := must.Get(cu.Device(0).MakeContext(cu.SchedAuto)) // current on this thread, which is locked
	defer check(theirs.Destroy)
	dev := must.Get(mr.WrapCurrentContext(cuda.New(cuda.Options{})))
	defer check(dev.Close)

	stream := must.Get(cu.MakeStreamWithPriority(0, cu.NonBlocking))
	defer check(stream.Destroy)
	s := must.Get(dev.WrapStream(driver.Stream(unsafe.Pointer(stream.C())), mr.WrapOptions{}))
	defer check(s.Close)

	again := must.Get(mr.WrapContext(dev.Backend(), dev.Info().Context))
	defer check(again.Close)
	fmt.Println("our context is theirs:", fmt.Sprintf("%#x", uintptr(again.Info().Context)) == theirs.String())

	p := must.Get(pool.NewPaged(dev, pool.Options{}))
	defer check(p.Close)
	made := make(chan *mr.Buffer[uint32, device.Ptr])
	go func() { made <- must.Get(mr.Make[uint32](p, 1, s)) }() // on a thread with no context
	buf := <-made
	defer check(buf.Free)

	module := must.Get(cu.LoadData(ptx))
	defer check(module.Unload)
	must.Do(store(module, cu.DevicePtr(buf.Ptr()), 42, stream))
	value, err := buf.At(ctx, 0, s)
	fmt.Println("their kernel stored:", value, err)
}

// inTheirContext runs f with a pool in a context that the binding made.
func inTheirContext(f func(dev *mr.Device, p *pool.Pool[device.Ptr])) {
	theirs := must.Get(cu.Device(1).MakeContext(cu.SchedAuto))
	defer check(theirs.Destroy)
	dev := must.Get(mr.WrapCurrentContext(cuda.New(cuda.Options{})))
	defer check(dev.Close)
	p := must.Get(pool.New(device.New(dev), pool.Options{}))
	defer check(p.Close)
	f(dev, p)
}

// theirStream frees a block under the binding's work, which then destroys the stream without a word.
func theirStream() {
	inTheirContext(func(dev *mr.Device, p *pool.Pool[device.Ptr]) {
		stream := must.Get(cu.MakeStreamWithPriority(0, cu.NonBlocking))
		handle := driver.Stream(unsafe.Pointer(stream.C()))
		s, ours := must.Get(dev.WrapStream(handle, mr.WrapOptions{})), must.Get(dev.NewStream())
		whole := mr.Layout{Size: 2 << 20}
		block := must.Get(p.Allocate(whole, s))
		release := fake.Hold(handle)
		must.Do(cu.MemsetD32Async(cu.DevicePtr(block), 1, 16, stream))
		must.Do(p.Deallocate(block, whole, s))
		must.Do(stream.Destroy())

		other := must.Get(mr.Make[byte](p, whole.Size, ours))
		defer check(other.Free)
		fmt.Println("reused while busy:", other.Ptr() == block)

		release()
		must.Do(p.SetMaxSize(2 * whole.Size))
		next := must.Get(mr.Make[byte](p, whole.Size, ours))
		defer check(next.Free)
		must.Do(next.Fill(2, ours)) // the fake objects unless this is ordered after the binding's work
		fmt.Println("reused once their stream is gone:", next.Ptr() == block)
	})
}

// streamZero works as mumax does: on the default stream, with device memory held as an unsafe.Pointer.
func streamZero() {
	inTheirContext(func(dev *mr.Device, p *pool.Pool[device.Ptr]) {
		s := must.Get(dev.WrapStream(0, mr.WrapOptions{Stable: true}))
		block := must.Get(p.Allocate(mr.Layout{Size: 4}, s))
		held := mr.UnsafePointer(block)
		must.Do(cu.MemsetD32Async(cu.DevicePtr(held), 7, 1, cu.NoStream))

		result := must.Get(mr.Make[uint32](pinned.New(dev), 1, s))
		defer check(result.Free)
		must.Do(cu.MemcpyAsync(cu.DevicePtr(result.Ptr()), cu.DevicePtr(held), 4, cu.NoStream))
		err := s.Synchronize(ctx)
		fmt.Println("filled on stream 0:", mr.Elements(result)[0], err)

		before := fake.Calls()
		must.Do(mr.Free(p, device.Ptr(held), s))
		block = must.Get(p.Allocate(mr.Layout{Size: 4}, s))
		fmt.Println("driver calls to free and allocate:", fake.Calls()-before)
		must.Do(mr.Free(p, block, s))
	})
}

// ourContext lends the binding our context, on a thread that has none.
func ourContext() {
	dev := must.Get(mr.Open("cuda"))
	defer check(dev.Close)
	s := must.Get(dev.WrapStream(0, mr.WrapOptions{Stable: true}))
	buf := must.Get(mr.Make[uint32](device.New(dev), 1, s))
	defer check(buf.Free)
	var module cu.Module
	must.Do(dev.Do(func() (err error) {
		module, err = cu.LoadData(ptx)
		return err
	}))
	defer func() { must.Do(dev.Do(module.Unload)) }()

	must.Do(dev.Do(func() error {
		return store(module, cu.DevicePtr(buf.Ptr()), 9, cu.NoStream)
	}))
	value, err := buf.At(ctx, 0, s)
	fmt.Println("inside Do their kernel stored:", value, err)
	fmt.Println("the thread's context afterwards:", must.Get(cu.CurrentContext()))
}
