// Package ipc shares device memory between processes on one Linux machine, without copying it.
//
// The owner calls [Export] on a live block and sends the [Handle] to another process, which calls [Import]. The
// importer's stream then waits for the work that the owner had queued. The block stays in place until the export and
// every import are closed, or their processes have ended.
//
// Both processes must run as one user, in one network namespace. A driver shares whole chunks and pages, so an importer
// can reach a block's neighbours: share only with processes that you trust.
package ipc

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// cleanUps undo the steps of an export or an import.
type cleanUps struct {
	mu    sync.Mutex
	steps []func() error
}

func (c *cleanUps) add(step func() error) { c.steps = append(c.steps, step) }

// run takes the steps in reverse. Each is safe only after the one before, so it stops at a failure, and resumes there
// when it is run again.
func (c *cleanUps) run() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for last := len(c.steps) - 1; last >= 0; last-- {
		if err := c.steps[last](); err != nil {
			return err
		}
		c.steps = c.steps[:last]
	}
	return nil
}

// useDevice returns the driver's side of dev, which it keeps open until the clean-ups have run.
func useDevice(dev *mr.Device, s *mr.Stream, undo *cleanUps) (driver.Sharer, error) {
	release, err := dev.Retain()
	if err != nil {
		return nil, err
	}
	undo.add(release)
	sharer, ok := dev.Driver().(driver.Sharer)
	if !ok {
		return nil, fmt.Errorf("%w: %v cannot share memory with other processes", mr.ErrUnsupported, dev)
	}
	if err := errors.Join(dev.Accepts(mr.DeviceMemory, s), s.Ready()); err != nil {
		return nil, err
	}
	_, err = s.Fence() // which also finds out if another library is capturing the stream
	return sharer, err
}
