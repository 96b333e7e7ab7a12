package torture

// The sweep's workloads for memory that changes under its blocks: growth, sleep, and a device that pools share.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/models"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
	"github.com/gpumr/gpumr/mr/transfer"
)

type byteBuffer = mr.Buffer[byte, device.Ptr]

func TestGrowthSurvivesEveryFault(t *testing.T) {
	sweepEach(t, growAndShrink, stacksOf(likeCUDA, "caching"), stacksOf(likeHIP, "paged Budget Observe Scope"))
}

func TestSleepSurvivesEveryFault(t *testing.T) {
	sweepEach(t, sleepAndWake(pinned.New), stacksOf(likeCUDA, "paged private"))
}

func TestSleepWithNoBackupSurvivesEveryFault(t *testing.T) {
	noBackup := func(*mr.Device) mr.MemoryResource[pinned.Ptr] { return nil }
	sweepEach(t, sleepAndWake(noBackup), stacksOf(sim.Config{FreeWaits: true, NoPageAlias: true}, "caching"))
}

func TestPoolsThatShareADeviceSurviveEveryFault(t *testing.T) {
	sweepEach(t, takeIdleMemory, stacksOf(sim.Config{Capacity: 10 * mib}, "paged", "device pool"))
}

func TestHoldsSurviveEveryFault(t *testing.T) {
	sweepEach(t, takeTurns, stacksOf(sim.Config{Capacity: 2 * mib}, "paged"))
}

func TestLoadsAndPitchedCopiesSurviveEveryFault(t *testing.T) {
	sweepEach(t, loadAndCopyRows, stacksOf(likeCUDA, "device pool"))
}

// steps tries each step in turn, and reports whether all are done.
func (c *trial) steps(what string, steps ...func() error) bool {
	for i, step := range steps {
		if !c.try(fmt.Sprintf("%s, step %d", what, i), step) {
			return false
		}
	}
	return true
}

// freeLater frees in the end whichever of the buffers have been made by then.
func (c *trial) freeLater(buffers ...**byteBuffer) {
	for _, b := range buffers {
		c.cleanUps = append(c.cleanUps, func() error { return (*b).Free() })
	}
}

// expect reads one byte of a buffer. A wrong value is a problem whatever the fault.
func (c *trial) expect(b *byteBuffer, i int, want byte, s *mr.Stream) error {
	got, err := b.At(context.Background(), i, s)
	if err == nil && got != want {
		c.must("live data", fmt.Errorf("byte %d of %d is %d, not %d", i, b.Len(), got, want))
	}
	return err
}

// keepingLength runs a change of length, which must change nothing if it fails.
func (c *trial) keepingLength(b *byteBuffer, change func() error) error {
	before, err := b.Len(), change()
	if err != nil && b.Len() != before {
		c.must("a change of length that failed", fmt.Errorf("%d bytes became %d", before, b.Len()))
	}
	return err
}

// growAndShrink shrinks a buffer under another stream's copy, and grows it again. An ordinary one grows beside it.
func growAndShrink(c *trial) {
	ctx := context.Background()
	a, b, ok := c.streams()
	if !ok {
		return
	}
	var cache, plain *byteBuffer
	c.freeLater(&cache, &plain)
	resize := func(n int, s *mr.Stream) func() error {
		return func() error { return c.keepingLength(cache, func() error { return cache.Resize(ctx, n, s) }) }
	}
	appendTo := func(to **byteBuffer, s *mr.Stream) func() error {
		return func() error { return c.keepingLength(*to, func() error { return (*to).Append(ctx, []byte{2}, s) }) }
	}
	c.steps("growing",
		func() (err error) { cache, err = mr.MakeGrowable[byte](ctx, c.resource, 0, 64*mib, a); return err },
		func() (err error) { plain, err = mr.Make[byte](c.resource, 256, b); return err },
		resize(2*mib, a),
		func() error { return cache.Fill(1, a) },
		appendTo(&cache, a),
		func() error { return b.WaitStream(a) },
		func() error {
			c.hold(b)
			end, err := cache.Slice(cache.Len()-plain.Len(), cache.Len())
			return errors.Join(err, mr.Copy(plain, end, b))
		},
		resize(100, a),
		func() error { c.gpu.ReleaseAll(); return mr.Trim(ctx, c.resource, 0) },
		resize(3*mib, nil),
		appendTo(&plain, b),
		func() error { return errors.Join(c.expect(cache, 99, 1, nil), c.expect(plain, 255, 2, b)) },
	)
}

// sleepAndWake puts to sleep a pool with blocks, a growable buffer and a graph, and frees a block meanwhile.
func sleepAndWake(backupOf func(*mr.Device) mr.MemoryResource[pinned.Ptr]) func(*trial) {
	return func(c *trial) {
		ctx, backup := context.Background(), backupOf(c.dev)
		a, b, ok := c.streams()
		if !ok {
			return
		}
		var cache *byteBuffer
		var graph *mr.Graph
		c.freeLater(&cache)
		c.cleanUps = append(c.cleanUps, func() error { return graph.Close() })
		kept, freed, want := c.take(1000, 1, a), c.take(20_000, 2, b), byte(3)
		if backup == nil && kept != nil && freed != nil {
			kept.value, freed.value, want = 0, 0, 0
		}
		asleep := kept != nil && freed != nil && c.steps("falling asleep",
			func() (err error) { cache, err = mr.MakeGrowable[byte](ctx, c.sleeper, 2, mib, a); return err },
			func() error { return cache.Fill(3, a) },
			func() (err error) {
				graph, err = a.Capture(func() error { return c.recordIncrement(cache, a) })
				return err
			},
			func() error { return c.sleeper.Sleep(ctx, backup) })
		if !asleep {
			return
		}
		if err := graph.Launch(a); !errors.Is(err, mr.ErrAsleep) || c.gpu.Used(0) > 0 {
			c.must("being asleep", fmt.Errorf("the pool has %d bytes, and a launch gives %w", c.gpu.Used(0), err))
		}
		c.give(freed, b)
		c.steps("waking", c.wake,
			func() error { return c.expect(cache, 0, want, a) },
			func() error { return graph.Launch(a) },
			func() error { return c.expect(cache, 1, want+1, a) })
	}
}

// recordIncrement captures a kernel that stores one more than a buffer's first byte in its second. In a private pool
// the graph has scratch too.
func (c *trial) recordIncrement(b *byteBuffer, s *mr.Stream) error {
	if c.traits == mrtest.ServesGraphs {
		scratch, err := mr.Make[byte](c.resource, c.unit, s)
		if err != nil {
			return err
		}
		c.freeLater(&scratch)
		if err := errors.Join(scratch.Fill(9, s), scratch.Free()); err != nil {
			return err
		}
	}
	return c.gpu.Launch(s.Handle(), sim.Kernel{
		Writes: []sim.Range{sim.RangeOf(b.Ptr(), 2)},
		Run:    func(_, writes [][]byte) { writes[0][1] = writes[0][0] + 1 },
	})
}

// wake checks that a wake is all or nothing, as far as the driver takes memory back.
func (c *trial) wake() error {
	err := c.sleeper.Wake(context.Background())
	if err != nil && (!c.sleeper.Asleep() || c.gpu.Used(0) > 0 && !c.lasting()) {
		c.must("a wake that failed", fmt.Errorf("asleep: %v, with %d bytes", c.sleeper.Asleep(), c.gpu.Used(0)))
	}
	return err
}

// takeIdleMemory has the stack and another pool take from each other a device that has room for only one.
func takeIdleMemory(c *trial) {
	a, b, ok := c.streams()
	if !ok {
		return
	}
	c.crowded = true
	c.take(1000, 1, a)
	c.give(c.take(6*c.unit, 2, a), a)
	var other *pool.Pool[device.Ptr]
	var taken *byteBuffer
	if !c.try("making a pool", func() (err error) { other, err = pool.NewPaged(c.dev, pool.Options{}); return err }) {
		return
	}
	c.closers = append(c.closers, other.Close)
	c.freeLater(&taken)
	if c.steps("taking another pool's memory",
		func() (err error) { taken, err = mr.Make[byte](other, 6*c.unit, b); return err },
		func() error { c.hold(b); return taken.Fill(3, b) },
		func() error { return taken.Free() },
	) {
		c.take(6*c.unit, 4, a)
	}
}

// takeTurns serves two models on a device that has room for one. The first has a backup, and the second is reloaded.
func takeTurns(c *trial) {
	var manager *models.Manager
	var other *pool.Pool[device.Ptr]
	if !c.steps("making a manager",
		func() (err error) { manager, err = models.New(c.dev); return err },
		func() (err error) { other, err = pool.NewPaged(c.dev, pool.Options{}); return err },
	) {
		return
	}
	c.closers = append(c.closers, other.Close)
	var weights [2]*byteBuffer
	c.freeLater(&weights[0], &weights[1])
	c.cleanUps = append(c.cleanUps, manager.Close)
	var both [2]*models.Model
	for i, memory := range []models.Memory{c.sleeper, other} {
		load := func(ctx context.Context) (err error) {
			if weights[i] == nil {
				if weights[i], err = mr.MakeContext[byte](ctx, memory, 1000, nil); err != nil {
					return err
				}
			}
			return weights[i].Upload(ctx, bytes.Repeat([]byte{byte(1 + i)}, 1000), nil)
		}
		opts := [...]models.Options{{Load: load, Backup: pinned.New(c.dev)}, {Load: load, Reload: load}}[i]
		var err error
		both[i], err = manager.Add(fmt.Sprint(i), memory, opts)
		c.must("adding a model", err)
	}
	c.sleeper = nil // it is the manager's now
	request := func(i int) func() error {
		return func() error {
			return both[i].Do(context.Background(), func(context.Context) error {
				return c.expect(weights[i], 999, byte(1+i), nil)
			})
		}
	}
	c.steps("serving", request(0), request(1), request(0), request(1))
}

// A memoryFile is a file of a fixed size.
type memoryFile []byte

func (f memoryFile) WriteAt(p []byte, offset int64) (int, error) { return copy(f[offset:], p), nil }

// loadAndCopyRows loads two chunks, moves a column of them in each way that rows can go, and saves the result.
func loadAndCopyRows(c *trial) {
	const pitch, height = 130 << 10, 2
	ctx := context.Background()
	a, _, ok := c.streams()
	file, column := make(memoryFile, pitch*height), make([]byte, height)
	file[pitch] = 7
	var buf *byteBuffer
	c.freeLater(&buf)
	at := func(x int) mr.Pitched[byte, device.Ptr] {
		whole, _ := mr.PitchedOf(buf, pitch, height, pitch)
		part, err := whole.Crop(x, 0, 1, height)
		c.must("cropping", err)
		return part
	}
	ok = ok && c.steps("loading",
		func() (err error) { buf, err = mr.Make[byte](c.resource, len(file), a); return err },
		func() error { return transfer.Load(ctx, buf, bytes.NewReader(file), 0, a, transfer.Options{}) },
		func() error { return mr.CopyPitched(at(1), at(0), a) },
		func() error { return at(1).Download(ctx, column, 1, a) },
		func() error { return at(2).Upload(ctx, column, 1, a) },
		func() error { return mr.CopyPitched(at(pitch-1), at(2), nil) },
		func() error { return transfer.Save(ctx, file, 0, buf, a, transfer.Options{}) })
	if ok && file[len(file)-1] != 7 {
		c.must("the file", errors.New("its last byte is wrong"))
	}
}
