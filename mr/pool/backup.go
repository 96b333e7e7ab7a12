package pool

// The backup is one pinned block, with the contents of the pool's blocks end to end. It leaves out what is free, in the
// pools that are built on this one too, such as the scratch of their graphs.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/internal/spans"
	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

const (
	// Two blocks are saved in one copy if what lies between them is at most 1/paddingShare of the second.
	paddingShare = 64
	// The copies are waited for, and the context is heeded, after each copyBatch bytes.
	copyBatch = 512 << 20
)

type backup struct {
	block     *mr.Buffer[byte, pinned.Ptr] // nil if there is none
	freeWaits bool                         // its free waits for the whole device
	runs      []addressRun
	freed     <-chan error // gets the result of a free that is under way, if one is
	copies    *mr.Stream   // nil unless work may be queued there that uses the pool's memory or the block
}

// An addressRun is a range of the pool's addresses, and if it has been saved, where it lies in the backup.
type addressRun struct{ addr, end, offset int }

// keptBlocks yields, in address order, the blocks of the pool's range that are not free: the live ones, and the freed
// ones that a graph may still use.
func (p *pages) keptBlocks(yield func(addr, end int) bool) {
	for id := range p.table.Blocks(p.segment) {
		switch b := *p.table.At(id); {
		case b.Owner == blocks.Live && !yield(b.Addr, b.Addr+b.Want):
			return
		case b.Owner == blocks.Held && b.Tag != tagStale && !yield(b.Addr, b.End()):
			return
		}
	}
}

// planBackup returns the runs to save, and their bytes. It releases the lock.
func (p *pages) planBackup() (runs []addressRun, size int) {
	var free []blocks.Run
	p.unlocked(func() {
		p.sleep.eachFollower(func(e *engine) {
			if e.private == nil || !e.private.checkpointed { // a restore makes free blocks live, with what they hold
				free = slices.AppendSeq(free, e.table.Runs())
			}
		})
	})
	var kept spans.Map[struct{}] // not a set, which would merge the reservations that lie side by side
	for addr, end := range p.keptBlocks {
		kept.Put(addr, end, struct{}{})
	}
	for _, run := range free {
		kept.Delete(run.Addr, run.End)
	}
	for b := range kept.All() {
		// No page between them is without a piece, since the padding is less than a page.
		if last := len(runs) - 1; last >= 0 && b.Lo-runs[last].end <= min((b.Hi-b.Lo)/paddingShare, p.size-1) {
			size, runs[last].end = size+b.Hi-runs[last].end, b.Hi
		} else {
			runs, size = append(runs, addressRun{b.Lo, b.Hi, size}), size+b.Hi-b.Lo
		}
	}
	for span := range p.growables.all.All() {
		g := span.Value
		g.needs()
		if length := min(max(g.layout.Size, g.heldTo), g.mapped); length > 0 {
			runs, size = append(runs, addressRun{g.base, g.base + length, size}), size+length
		}
	}
	return runs, size
}

// saveContents copies the blocks of a suspended pool into a new backup.
func (p *pages) saveContents(ctx context.Context, to mr.MemoryResource[pinned.Ptr]) (err error) {
	if dev := mr.DeviceOf(to); dev != nil && dev.Backend() != p.dev.Backend() {
		return fmt.Errorf("%w: %v cannot copy into pinned memory of %v", mr.ErrWrongDevice, p.dev, dev)
	}
	runs, size := p.planBackup()
	if size == 0 {
		return nil
	}
	made := backup{runs: runs}
	p.unlocked(func() {
		made.freeWaits = mr.PropertiesOf(to).FreeWaits == mr.WaitsForDevice
		made.block, err = mr.MakeContext[byte](ctx, to, size, nil)
	})
	if err != nil {
		return fmt.Errorf("allocating a backup of %s: %w", units.Format(size), err)
	}
	p.backup = made
	ptr := made.block.Ptr()
	return p.transfer(ctx, runs, func(d driver.Device, addr driver.Addr, offset, size int, s driver.Stream) error {
		return d.Copy(driver.Addr(ptr)+driver.Addr(offset), addr, size, s)
	})
}

// restoreContents fills the blocks in the pieces of a wake. If their contents were dropped, it clears them: they may
// have been handed out cleared, and the driver may have had the memory from another model's pool.
func (p *pages) restoreContents(ctx context.Context, mapped []addressRun) error {
	if p.dropped {
		return p.transfer(ctx, mapped, func(d driver.Device, addr driver.Addr, _, size int, s driver.Stream) error {
			return d.Fill(addr, 0, size, s)
		})
	}
	var runs []addressRun // without the pages of the blocks that have been freed since
	var present spans.Set
	for _, run := range mapped {
		present.Add(run.addr, run.end)
	}
	for _, run := range p.backup.runs {
		for part := range present.Within(run.addr, run.end) {
			runs = append(runs, addressRun{part.Lo, part.Hi, run.offset + part.Lo - run.addr})
		}
	}
	ptr := p.backup.block.Ptr()
	return p.transfer(ctx, runs, func(d driver.Device, addr driver.Addr, offset, size int, s driver.Stream) error {
		return d.Copy(addr, driver.Addr(ptr)+driver.Addr(offset), size, s)
	})
}

// A queueFunc queues the work for size bytes at addr, which lie at an offset in the backup.
type queueFunc func(d driver.Device, addr driver.Addr, offset, size int, s driver.Stream) error

// transfer has queue put work for each run on a stream of its own, and waits for that. It releases the lock.
// It goes to the driver directly, since the pool's memory is barred to everyone else.
func (p *pages) transfer(ctx context.Context, runs []addressRun, queue queueFunc) (err error) {
	if len(runs) == 0 {
		return nil
	}
	var s *mr.Stream
	if p.unlocked(func() { s, err = p.dev.NewStream() }); err != nil {
		return err
	}
	p.backup.copies = s
	block := p.backup.block
	p.unlocked(func() {
		if err = block.UseOn(s); err != nil { // a scope or an arena may have ended it, or be about to
			err = fmt.Errorf("the backup has gone: %w", err)
		}
		queued := 0
		for _, run := range runs {
			for addr := run.addr; addr < run.end && err == nil; addr += copyBatch {
				size := min(run.end-addr, copyBatch)
				if queued += size; queued > copyBatch {
					queued, err = size, s.Synchronize(context.Background())
				}
				if err = cmp.Or(err, ctx.Err()); err == nil {
					err = s.Enqueue(func(handle driver.Stream) error {
						return p.dev.Housekeep(func() error {
							return queue(p.dev.Driver(), driver.Addr(addr), run.offset+addr-run.addr, size, handle)
						})
					})
				}
			}
		}
	})
	return cmp.Or(err, p.awaitCopies())
}

// awaitCopies waits for the work of a transfer, which cannot be abandoned, and gives a passing fault a second try.
func (p *pages) awaitCopies() (err error) {
	s := p.backup.copies
	if s == nil {
		return nil
	}
	p.unlocked(func() {
		if err = s.Synchronize(context.Background()); err != nil {
			err = s.Synchronize(context.Background())
		}
		if err == nil || errors.Is(err, mr.ErrDeviceLost) {
			_ = p.dev.Undo(s.Close) // the device tries again if that fails
		}
	})
	if err == nil || errors.Is(err, mr.ErrDeviceLost) { // a lost device runs no more work
		p.backup.copies = nil
	}
	return err
}

// freeBackup frees the backup's block, if there is one. Where that waits for the whole device and cannot be cancelled,
// it waits only until ctx ends. The free then goes on by itself, and the next call collects its result.
func (p *pages) freeBackup(ctx context.Context) (err error) {
	if err := p.awaitCopies(); err != nil || p.backup.block == nil {
		return err
	}
	b := p.backup
	p.unlocked(func() {
		if b.freed == nil {
			if !b.freeWaits {
				err = b.block.Free()
				return
			}
			result := make(chan error, 1)
			go func() { result <- b.block.Free() }()
			b.freed = result
		}
		select {
		case err = <-b.freed:
			b.freed = nil
		case <-ctx.Done():
			err = ctx.Err()
		}
	})
	if p.backup.freed = b.freed; err == nil {
		p.backup = backup{}
	}
	return err
}
