package metal

import (
	"fmt"
	"os"
	"strconv"

	"github.com/gpumr/gpumr/mr/driver"
)

// Usage is a device's memory, in bytes.
type Usage struct {
	Allocated   int // in this library's buffers, including what pools keep idle in them
	Driver      int // what Metal has allocated for the whole process
	Recommended int // the working set that the device can hold without slowing down
	Limit       int // an allocation that would take Driver above this fails; 0 means none

	// LowWatermark is the value for pool.Options.SoftLimit, past which a pool gives back idle memory before it grows.
	// It is Recommended times $GPUMR_METAL_LOW_WATERMARK_RATIO, or else 1.4, and at most Limit. 0 means none.
	LowWatermark int
}

// String gives the figures that explain a refusal.
func (u Usage) String() string {
	limit := "no limit"
	if u.Limit > 0 {
		limit = fmt.Sprintf("limit %d", u.Limit)
	}
	return fmt.Sprintf("%d bytes allocated, %d by others, %s", u.Allocated, max(u.Driver-u.Allocated, 0), limit)
}

// MemoryUsage returns the device's present figures.
func MemoryUsage(dev driver.Device) (usage Usage, err error) {
	err = with("MemoryUsage", dev, func(d *device) error {
		usage = d.usage()
		return nil
	})
	return usage, err
}

// SetMemoryFraction sets [Usage.Limit] to a fraction, from 0 to 2, of the recommended working set. 0 means no limit.
// The default is $GPUMR_METAL_HIGH_WATERMARK_RATIO, or else 1.7. Memory that is already allocated stays.
func SetMemoryFraction(dev driver.Device, fraction float64) error {
	const call = "SetMemoryFraction"
	return with(call, dev, func(d *device) error { return setFraction(call, &d.watermarks.high, fraction) })
}

// watermarks are fractions of the recommended working set.
type watermarks struct{ high, low float64 }

func watermarksFromEnvironment() (watermarks, error) {
	marks := watermarks{high: 1.7, low: 1.4} // PyTorch's
	if err := readFraction("GPUMR_METAL_HIGH_WATERMARK_RATIO", &marks.high); err != nil {
		return marks, err
	}
	err := readFraction("GPUMR_METAL_LOW_WATERMARK_RATIO", &marks.low)
	return marks, err
}

func readFraction(variable string, mark *float64) error {
	text := os.Getenv(variable)
	if text == "" {
		return nil
	}
	fraction, err := strconv.ParseFloat(text, 64)
	if err != nil {
		return fail(variable, nil, "%q is not a number", text)
	}
	return setFraction(variable, mark, fraction)
}

func setFraction(call string, mark *float64, fraction float64) error {
	if fraction >= 0 && fraction <= 2 { // false of NaN
		*mark = fraction
		return nil
	}
	return fail(call, nil, "the fraction %v is not from 0 to 2", fraction)
}

// share turns a watermark into bytes. Only a fraction of 0 gives 0, which means none.
func (d *device) share(fraction float64) int {
	if fraction == 0 {
		return 0
	}
	return max(int(fraction*float64(d.info.Memory)), 1)
}

func (d *device) driverBytes() int { return d.object.Int("currentAllocatedSize") }

func (d *device) usage() Usage {
	u := Usage{
		Driver:       d.driverBytes(),
		Recommended:  d.info.Memory,
		Limit:        d.share(d.watermarks.high),
		LowWatermark: d.share(d.watermarks.low),
	}
	if u.Limit > 0 {
		u.LowWatermark = min(u.LowWatermark, u.Limit)
	}
	for span := range d.buffers.All() {
		u.Allocated += span.Value.size
	}
	return u
}

// admit enforces the limit. Metal itself goes on allocating, and swapping, far beyond the working set.
func (d *device) admit(size int) error {
	if limit := d.share(d.watermarks.high); limit > 0 && size > limit-d.driverBytes() {
		return fail("Alloc", driver.ErrOutOfMemory, "%d more bytes exceed the memory fraction: %v", size, d.usage())
	}
	return nil
}

// FreeMemory is what remains of the recommended working set, or of the limit if that is lower.
func (d *device) FreeMemory() (free int, err error) {
	err = d.working("FreeMemory", func() error {
		total := d.info.Memory
		if limit := d.share(d.watermarks.high); limit > 0 {
			total = min(total, limit)
		}
		free = max(total-d.driverBytes(), 0)
		return nil
	})
	return free, err
}
