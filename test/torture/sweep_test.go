package torture

// The sweep runs a workload once for each of its driver calls, and fails that call.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

var faults = map[string]sim.Fault{
	"once":     {}, // a call that takes memory runs out of it
	"stickily": {Sticky: true, Err: errors.New("not a lack of memory")},
	"lost":     {Lost: true},
}

// A trial is one run of a workload under one fault.
type trial struct {
	built
	gpu      *sim.GPU
	fault    sim.Fault
	first    int // the count of calls when the fault was armed
	failures int
	problems []error
	crowded  bool // the device is truly full, so a fault in making room may leave only its refusal

	live     []*block
	cleanUps []func() error // repeatable; they run in reverse
}

// sweep fails each call in turn, in each way, until the workload ends before the fault.
func sweep(t *testing.T, st stack, workload func(*trial)) {
	t.Parallel()
	dog := watchdog(t)
	defer dog.Stop()
	for how, fault := range faults {
		for fault.Nth = 1; ; fault.Nth++ {
			dog.Reset(patience)
			c := &trial{fault: fault}
			struck := c.run(st, workload)
			if len(c.problems) > 0 {
				t.Errorf("with call %d failing %s: %v", fault.Nth, how, errors.Join(c.problems...))
				break
			}
			if !struck {
				require.Greater(t, fault.Nth, 10, "the workload does too little")
				break
			}
		}
	}
}

func (c *trial) run(st stack, workload func(*trial)) (struck bool) {
	st.config.Races = true
	c.gpu, c.capacity = sim.New(st.config), 13
	var err error
	if c.dev, err = mr.OpenDriver(c.gpu, 0); err != nil {
		c.must("opening the device", err)
		return false
	}
	c.first = c.gpu.Calls()
	clearFault := c.gpu.Inject(c.fault)
	if c.try("building the stack", func() error { return c.build(st) }) {
		workload(c)
	}
	struckWorkload := c.struck()
	c.try("cleaning up", c.cleanUp)
	if c.lasting() && struckWorkload && c.failures == 0 {
		c.must("a lasting fault", errors.New("no error came back"))
	}
	if struck = c.struck(); struck && c.fault.Lost {
		// Nothing can be given back to a lost device, so these need only return. Reviving it first spares the host.
		clearFault()
		_, _ = c.dev.Synchronize(context.Background()), c.giveAllBack()
		c.gpu.Inject(sim.Fault{Lost: true})
		_ = c.dev.Close()
		return true
	}
	clearFault()
	c.must("cleaning up after the fault", c.cleanUp())
	c.must("closing the device", c.dev.Close())
	c.must("the simulator", errors.Join(c.gpu.Err(), c.gpu.Leaks()))
	return struck
}

func (c *trial) struck() bool  { return c.gpu.Calls()-c.first >= c.fault.Nth }
func (c *trial) lasting() bool { return c.fault.Sticky || c.fault.Lost }

func (c *trial) must(what string, err error) {
	if err != nil {
		c.problems = append(c.problems, fmt.Errorf("%s: %w", what, err))
	}
}

// try takes a step, and reports whether it is done. Its error must name the fault, and if that passes, a second try
// must succeed.
func (c *trial) try(what string, step func() error) bool {
	err := step()
	if err == nil {
		return true
	}
	switch c.failures++; {
	case !c.struck():
		c.must(what+", before the fault", err)
	case c.failures > 1 && errors.Is(err, mr.ErrOutOfMemory): // what could not be freed takes up the room
	case !c.namesTheFault(err):
		c.must(what+" fails for another reason than the fault", err)
	case !c.lasting():
		err = step()
		c.must(what+", after a passing fault", err)
	}
	return err == nil
}

func (c *trial) namesTheFault(err error) bool {
	if c.crowded && errors.Is(err, mr.ErrOutOfMemory) {
		return true
	}
	if c.fault.Lost {
		return errors.Is(err, mr.ErrDeviceLost)
	}
	return strings.Contains(err.Error(), "injected fault")
}

// cleanUp checks the live data, and gives everything back.
func (c *trial) cleanUp() error {
	c.gpu.ReleaseAll()
	err := c.dev.Synchronize(context.Background())
	if err == nil && c.sleeper != nil && c.sleeper.Asleep() {
		err = c.wake() // so that the live data shows whether the backup is whole
	}
	if err == nil {
		err = c.checkLiveData()
	}
	if err != nil && !c.fault.Lost {
		return err
	}
	return errors.Join(err, c.giveAllBack())
}

func (c *trial) giveAllBack() (err error) {
	for i, cleanUp := range slices.Backward(c.cleanUps) {
		if err = cleanUp(); err != nil {
			return err
		}
		c.cleanUps = c.cleanUps[:i]
	}
	for _, b := range slices.Clone(c.live) {
		err = errors.Join(err, c.free(b, nil))
	}
	if err != nil {
		return err
	}
	return c.close()
}

func (c *trial) checkLiveData() error {
	for _, b := range c.live {
		if b.value == 0 {
			continue
		}
		end, got := b.ends()[1], make([]byte, 1)
		if err := c.dev.Driver().Read(got, end.Addr); err != nil {
			return err
		}
		if got[0] != b.value {
			c.must("live data", fmt.Errorf("%+v holds %#x, though its owner wrote %#x", b.Block, got[0], b.value))
		}
	}
	return nil
}

func (c *trial) free(b *block, s *mr.Stream) error {
	err := c.Deallocate(b.Ptr, b.Layout, s)
	if err == nil {
		c.live = slices.DeleteFunc(c.live, func(other *block) bool { return other == b })
	} else if c.poisons {
		b.value = 0
	}
	return err
}
