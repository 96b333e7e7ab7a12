package ipc

import (
	"errors"
	"sync"

	"github.com/gpumr/gpumr/internal/undo"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// chunks are those that are open in this process. A driver may open each only once, so its blocks share the mapping.
var chunks = struct {
	sync.Mutex
	open map[chunkKey]*chunk
}{open: map[chunkKey]*chunk{}}

type chunkKey struct {
	backend driver.Driver
	context driver.Context
	token   driver.Token
}

type chunk struct {
	base     driver.Addr
	imports  int
	cleanUps undo.Steps
}

// openChunk returns where a chunk is mapped, which it stays until the clean-ups have run.
func openChunk(dev *mr.Device, sharer driver.Sharer, token driver.Token, cleanUps *undo.Steps) (driver.Addr, error) {
	key := chunkKey{dev.Backend(), dev.Info().Context, token}
	chunks.Lock()
	defer chunks.Unlock()
	c := chunks.open[key]
	if c == nil {
		// The chunk may outlast this import, and so holds the device itself.
		release, err := dev.Retain()
		if err != nil {
			return 0, err
		}
		c = &chunk{}
		if c.base, err = sharer.ImportMemory(token); err != nil {
			return 0, errors.Join(err, release())
		}
		c.cleanUps.Add(release)
		c.cleanUps.Add(func() error { delete(chunks.open, key); return nil })
		c.cleanUps.Add(func() error { return sharer.CloseMemory(c.base) })
		chunks.open[key] = c
	}
	c.imports++
	cleanUps.Add(c.leave)
	return c.base, nil
}

// leave takes away one import. The last stays counted if the chunk will not close, since it is tried again.
func (c *chunk) leave() error {
	chunks.Lock()
	defer chunks.Unlock()
	if c.imports > 1 {
		c.imports--
		return nil
	}
	return c.cleanUps.Run()
}
