package metal

import "github.com/gpumr/gpumr/mr/driver"

const (
	QueueShare   = queueShare
	BatchLimit   = batchLimit
	StagingLimit = stagingLimit
)

var KernelSource = kernelSource

// NewDriver returns a back end that looks for each system library where locate says.
func NewDriver(locate func(path string) string) driver.Driver {
	return newBackend(func() (*libraries, error) { return load(locate) })
}
