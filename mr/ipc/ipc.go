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

	"github.com/gpumr/gpumr/internal/undo"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// useDevice returns the driver's side of dev, which it keeps open until the clean-ups have run.
func useDevice(dev *mr.Device, s *mr.Stream, cleanUps *undo.Steps) (driver.Sharer, error) {
	release, err := dev.Retain()
	if err != nil {
		return nil, err
	}
	cleanUps.Add(release)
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
