package sim_test

import (
	"bytes"
	"encoding/binary"
	"math"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/hostmem"
	"github.com/gpumr/gpumr/internal/raw"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func TestDeviceMemoryIsRoundedCountedDirtyAndReusedAtOnce(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 2048})
	x, y := r.alloc(1), r.alloc(1000)
	require.EqualValues(t, 256, x%512)
	require.Equal(t, x+256, y)
	require.NotContains(t, r.read(y, 1024), byte(0))
	require.Equal(t, 768, must(r.FreeMemory()))
	for _, size := range []int{769, math.MaxInt} {
		require.ErrorIs(t, errOf(r.Alloc(driver.DeviceMemory, size, 0)), driver.ErrOutOfMemory)
	}

	r.ok(r.Write(x, []byte{0}), r.Free(driver.DeviceMemory, x), r.Free(driver.DeviceMemory, y))
	require.Equal(t, []int{0, 1280, 0}, []int{r.gpu.Used(0), r.gpu.Peak(0), r.gpu.Used(9)})
	require.Equal(t, x, r.alloc(2048))
	require.NotZero(t, r.read(x, 1)[0])
}

func TestCapacityMayExceedTheHost(t *testing.T) {
	const size = 30 << 30
	r := racing(t)
	before := liveHeap()
	x, y := r.alloc(size), r.alloc(size)
	r.ok(r.Write(x+size-3, []byte("end")), r.Fill(x, 7, size-3, r.a), r.Copy(y, x, size, r.a))
	r.sync(r.a)
	require.Equal(t, "\x07end", string(r.read(y+size-4, 4)))
	require.Less(t, liveHeap()-before, mib)
}

func TestAddressSpaceCanRunOut(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 1 << 50})
	require.ErrorContains(t, errOf(r.Alloc(driver.DeviceMemory, 1<<45, 0)), "address space")
	require.ErrorContains(t, errOf(r.Reserve(1<<60, 0)), "address space")
	require.Zero(t, r.gpu.Used(0))
}

func TestBytesTravelThroughEveryKindOfMemory(t *testing.T) {
	r := racing(t)
	pinned, managed := must(r.Alloc(driver.PinnedMemory, 64, 0)), must(r.Alloc(driver.ManagedMemory, 64, 0))
	paged, _ := r.mapped(2)
	across, plain := paged+page-5, r.alloc(64)
	require.NotZero(t, raw.Slice[byte](pinned, 1)[0])
	require.True(t, r.gpu.Pinned(pinned+1) && !r.gpu.Pinned(managed) && !r.gpu.Pinned(0))

	r.ok(r.Write(pinned, []byte("hello, world")), r.Copy(across, pinned, 12, r.a), r.Copy(plain, across, 12, r.a),
		r.FillWords(plain+12, 0x01020304, 2, r.a), r.Copy(across-1, plain, 20, r.a), r.Copy(managed, across-1, 20, r.a),
		r.Fill(managed+20, '!', 1, r.a), r.Copy(managed, pinned, 0, r.a))
	r.sync(r.a)
	word := binary.NativeEndian.AppendUint32(nil, 0x01020304)
	require.Equal(t, bytes.Join([][]byte{[]byte("hello, world"), word, word, {'!'}}, nil), raw.Slice[byte](managed, 21))
	r.ok(r.Free(driver.PinnedMemory, pinned), r.sibling(1).Free(driver.ManagedMemory, managed))
	require.Zero(t, r.gpu.Live().HostBytes)
}

func TestMisuseOfMemoryIsRefusedAndRemembered(t *testing.T) {
	r := newRig(t, sim.Config{Devices: 2})
	other := r.sibling(1)
	x, _ := r.alloc(512), r.alloc(512)
	r.misused(errOf(r.Alloc(driver.DeviceMemory, 0, 0)), "size 0")
	r.misused(errOf(r.Alloc(driver.HostMemory, 1, 0)), "host memory")
	r.misused(errOf(r.Alloc(driver.PinnedMemory, 1, driver.AttachHost)), "flags")
	r.misused(r.Free(driver.HostMemory, x), "host memory")
	r.misused(r.Free(driver.DeviceMemory, x+256), "256 bytes into")
	r.misused(r.Free(driver.PinnedMemory, x), "no pinned allocation")
	r.misused(other.Free(driver.DeviceMemory, x), "on device 0, not 1")
	r.misused(r.Fill(x, 0, 513, r.a), "out of bounds")
	r.misused(r.Fill(x, 0, -1, r.a), "size -1")
	r.misused(r.Fill(x, 0, 1, other.a), "of device 1")
	r.misused(r.FillWords(x+1, 0, 1, r.a), "1 words")
	r.misused(r.Copy(x, x+10, 11, r.a), "overlap")
	r.misused(r.Read(make([]byte, 1), 8), "not allocated")

	release := r.gpu.Hold(r.a)
	r.ok(r.Fill(x, 1, 1, r.a))
	r.misused(r.Free(driver.DeviceMemory, x), "under queued work")
	release()
	r.sync(r.a)
	r.ok(r.Free(driver.DeviceMemory, x))
	r.misused(r.Free(driver.DeviceMemory, x), "no device allocation")
}

func TestFreeCanWaitForEveryStream(t *testing.T) {
	r := newRig(t, sim.Config{FreeWaits: true, Races: true})
	x, ran := r.alloc(2), make(chan struct{})
	r.ok(r.gpu.Launch(r.b, sim.Kernel{Writes: []sim.Range{{x, 1}}, Run: func(_, _ [][]byte) { close(ran) }}))
	r.ok(r.DestroyStream(r.b))
	<-ran
	release := r.gpu.Hold(r.a)
	r.ok(r.Fill(x+1, 1, 1, r.a))
	freed := make(chan error)
	go func() { freed <- r.Free(driver.DeviceMemory, x) }()
	for r.gpu.CallsTo(sim.CallFree) == 0 {
		runtime.Gosched()
	}
	require.Equal(t, 256, r.gpu.Used(0))
	release()
	r.ok(<-freed)
}

func TestRegisteredMemory(t *testing.T) {
	r := racing(t)
	addr, x := must(hostmem.Map(4096)), r.alloc(1)
	defer hostmem.Unmap(addr, 4096)
	raw.Slice[byte](addr, 1)[0] = 9
	require.Error(t, errOf(r.DeviceAddr(addr)))
	r.ok(r.Register(addr, 4096, true), r.Copy(x, must(r.DeviceAddr(addr)), 1, r.a))
	require.ErrorContains(t, r.Register(addr+1, 1, false), "already")
	require.Equal(t, 1, r.gpu.Live().Registrations)
	r.misused(r.Register(x, 1, false), "no host memory")
	r.misused(r.Fill(addr, 0, 1, r.a), "read-only")
	r.misused(r.Unregister(addr), "has not waited")
	r.sync(r.a)
	r.holds(x, 1, 9)
	r.ok(r.Unregister(addr))
	r.misused(r.Unregister(addr), "no registered range")
}

func TestAdviceAndPrefetchesShowInPlacement(t *testing.T) {
	r := racing(t)
	x := must(r.Alloc(driver.ManagedMemory, 1024, driver.AttachHost))
	at := func(addr driver.Addr) sim.Placement {
		p, ok := r.gpu.Placement(addr)
		require.True(t, ok)
		return p
	}
	release := r.gpu.Hold(r.a)
	r.ok(r.Advise(x, 512, driver.ReadMostly, 0), r.Advise(x, 512, driver.PreferredLocation, 1),
		r.Advise(x, 512, driver.AccessedBy, 1), r.Advise(x, 512, driver.AccessedBy, driver.CPU),
		r.Prefetch(x, 512, 1, r.a))
	require.Equal(t, driver.CPU, at(x).Location)
	release()
	r.sync(r.a)
	require.Equal(t, sim.Placement{Location: 1, ReadMostly: true, Preferred: []int{1}, AccessedBy: []int{-1, 1}}, at(x))
	require.Equal(t, sim.Placement{Location: driver.CPU}, at(x+512))

	r.ok(r.Advise(x, 1, driver.UnsetReadMostly, 0), r.Advise(x, 1, driver.UnsetPreferredLocation, 0),
		r.Advise(x, 1, driver.UnsetAccessedBy, driver.CPU))
	require.Equal(t, sim.Placement{Location: 1, AccessedBy: []int{1}}, at(x))

	r.misused(r.Advise(x, 1, 0, 0), "advice 0")
	r.misused(r.Prefetch(x, 1025, 0, r.a), "not within")
	require.ErrorIs(t, r.Advise(x, 1, driver.AccessedBy, 2), driver.ErrNoDevice)
	_, ok := r.gpu.Placement(r.alloc(1))
	require.False(t, ok)
}

func TestPeersNeedAccessExceptToCopy(t *testing.T) {
	r := racing(t)
	other := r.sibling(1)
	x := r.alloc(8)
	far, _ := other.mapped(1)
	r.misused(other.Fill(x, 1, 8, other.a), "no peer access")
	r.ok(other.EnablePeer(r.fullDevice), other.Fill(x, 1, 8, other.a), r.Wait(r.a, other.mark(other.a)))
	r.misused(r.Copy(far, x, 8, r.a), "not granted to device 0")
	r.misused(r.CopyPeer(far, r.fullDevice, x, r.fullDevice, 8, r.a), "not on device 0")
	r.misused(r.CopyPeer(far, other.fullDevice, x, nil, 8, r.a), "not of this simulator")
	r.ok(r.CopyPeer(far, other.fullDevice, x, r.fullDevice, 8, r.a))
	r.sync(r.a)
	r.ok(other.Grant(far, page, 0))
	r.holds(far, 8, 1)
}

func TestPagesKeepTheirBytesAndAlias(t *testing.T) {
	r := racing(t)
	base, pages := r.mapped(1)
	alias := base + 2*page
	r.ok(r.Fill(base, 5, page, r.a), r.Map(alias, page, pages[0]))
	r.misused(r.Fill(alias, 6, 1, r.a), "not granted")
	r.ok(r.Grant(alias, page, 0))
	r.sync(r.a)

	// Work through the new address does not stand in the way of unmapping the old.
	release := r.gpu.Hold(r.a)
	r.ok(r.Fill(alias, 6, 1, r.a), r.Unmap(base, page))
	release()
	r.sync(r.a)
	require.Equal(t, []byte{6, 5}, r.read(alias, 2))
	require.Equal(t, page, r.gpu.Used(0))
	r.ok(r.Unmap(alias, page), r.ReleasePage(pages[0]), r.Unreserve(base, 4*page))
	require.Zero(t, r.gpu.Used(0))
	require.Zero(t, must(r.Reserve(page, 1<<40))%(1<<40))
}

func TestMisuseOfPagesIsRefusedAndRemembered(t *testing.T) {
	r := newRig(t, sim.Config{Devices: 2, Capacity: 3 * page, NoPageAlias: true, NoPeers: true})
	require.Equal(t, page, must(r.Granularity()))
	base, pages := r.mapped(1)
	large := must(r.NewPage(2*page, false))
	require.ErrorIs(t, errOf(r.NewPage(page, false)), driver.ErrOutOfMemory)
	require.ErrorIs(t, r.Grant(base, page, 1), driver.ErrUnsupported)
	r.misused(errOf(r.NewPage(mib, false)), "no whole pages")
	r.misused(errOf(r.Reserve(page, 3)), "alignment 3")
	r.misused(r.Map(base+page, page, pages[0]), "already mapped")
	r.misused(r.Map(base, 2*page, large), "a page is mapped")
	r.misused(r.Map(base+page, page, large), "of a page of")
	r.misused(r.Map(base+3*page, 2*page, large), "not within a reservation")
	r.misused(r.Grant(base, 2*page, 0), "no mapping")
	r.misused(r.Fill(base, 0, page+1, r.a), "out of bounds")
	r.ok(r.Map(base+page, 2*page, large))
	r.misused(r.Grant(base, 2*page, 0), "end inside")
	r.misused(r.Unmap(base, 3*page), "of a mapping of")
	r.misused(r.Unmap(base+2*page, page), "no mapping starts")
	r.misused(r.ReleasePage(large), "still mapped")
	r.misused(r.Unreserve(base, page), "whole reservation")
	r.misused(r.Unreserve(base, 4*page), "a page is mapped")
	r.misused(errOf(r.ExportPage(large)), "shareable")
}

func TestAsyncPoolReusesInStreamOrder(t *testing.T) {
	r := newRig(t, sim.Config{Capacity: 2 * mib, Races: true})
	p := must(r.NewPool(math.MaxInt))
	release := r.gpu.Hold(r.a)
	for range 3 {
		r.ok(r.FreeAsync(must(r.AllocAsync(p, mib, r.a)), r.a))
	}
	r.ok(r.TrimPool(p, 0))
	require.Equal(t, mib, must(r.PoolReserved(p)), "the free is still queued")

	x := must(r.AllocAsync(p, mib, r.b))
	require.True(t, must(r.Done(r.mark(r.b))), "with room to grow, b does not wait")
	y := must(r.AllocAsync(p, mib, r.b))
	require.False(t, must(r.Done(r.mark(r.b))), "on a full device, it does")
	require.ErrorIs(t, errOf(r.AllocAsync(p, 1, r.b)), driver.ErrOutOfMemory)

	release()
	r.ok(r.FreeAsync(x, r.b), r.DestroyPool(p))
	require.NotZero(t, r.gpu.Used(0))
	r.ok(r.FreeAsync(y, r.b))
	require.Zero(t, r.gpu.Used(0))
}

func TestDefaultPoolKeepsNothingAcrossASynchronization(t *testing.T) {
	r := racing(t)
	p := must(r.DefaultPool())
	r.ok(r.FreeAsync(must(r.AllocAsync(p, mib, r.a)), r.a))
	require.Equal(t, mib, r.gpu.Used(0))
	r.sync(r.a)
	require.Zero(t, r.gpu.Used(0))
	r.misused(r.DestroyPool(p), "default pool")
	r.misused(r.FreeAsync(r.alloc(1), r.a), "no async allocation")
	r.misused(errOf(r.AllocAsync(p, 0, r.a)), "size 0")
}

func BenchmarkAllocFree(b *testing.B) {
	r := newRig(b, sim.Config{})
	for range 1000 {
		r.alloc(mib)
	}
	for b.Loop() {
		if err := r.Free(driver.DeviceMemory, r.alloc(mib)); err != nil {
			b.Fatal(err)
		}
	}
}

// Go puts its heap at a random place in each run. No byte is touched here, so any address can stand for it.
func TestMemoryCanBeRegisteredWhereverGoHasItsHeap(t *testing.T) {
	r := racing(t)
	first, reserved := r.alloc(256), must(r.Reserve(1<<40, 0))
	r.misused(r.Register(reserved, 1, false), "no host memory")
	require.Greater(t, reserved, driver.Addr(1<<46))
	for _, heap := range []driver.Addr{first + 260, 0x1800_0000_0000, 0x2400_0000_0000, 0x3478_a405_e000} {
		r.ok(r.Register(heap, 100, false))
		require.Greater(t, r.alloc(256), first+360)
		r.ok(r.Unregister(heap))
	}
	r.ok(r.Unreserve(reserved, 1<<40))
}
