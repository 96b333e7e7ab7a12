package mr_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestUndoIsTriedAgainUntilItSucceeds(t *testing.T) {
	dev, _ := mrtest.Device(t)
	failure, tries := errors.New("not yet"), 0
	require.ErrorIs(t, dev.Undo(func() error {
		if tries++; tries < 4 {
			return failure
		}
		return nil
	}), failure)
	require.NoError(t, dev.Synchronize(t.Context()))
	require.ErrorIs(t, dev.Close(), failure)
	require.NoError(t, errors.Join(dev.Close(), dev.Close()))
	require.Equal(t, 4, tries)

	require.Error(t, dev.Undo(nil))
	require.ErrorIs(t, (*mr.Device)(nil).Undo(func() error { return failure }), failure)
}

func TestFillInHostOrderOutlastsAPassingFaultInItsWait(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	buf, err := mr.Make[byte](device.New(dev), 8, nil)
	require.NoError(t, err)
	gpu.Inject(sim.Fault{Call: sim.CallDone})
	require.NoError(t, errors.Join(buf.Fill(1, nil), buf.Fill(2, nil), buf.Free()))
}

func TestFailedResizeLeaksNothingWhenItsRollbackFailsToo(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	s := mrtest.Stream(t, dev)
	buf, err := mr.Make[byte](device.New(dev), 8, s)
	require.NoError(t, err)
	clearFault := gpu.Inject(sim.Fault{Call: sim.CallFree, Sticky: true})
	require.Error(t, buf.Resize(t.Context(), 1000, s))
	clearFault()
	require.NoError(t, errors.Join(buf.Free(), dev.Synchronize(t.Context())))
	require.Zero(t, gpu.Used(0))
}

func TestBufferCanBeFreedAfterItsPrivateStreamFailedToClose(t *testing.T) {
	dev, gpu := mrtest.Device(t)
	buf, err := mr.Make[byte](device.New(dev), 8, nil)
	require.NoError(t, err)
	clearFault := gpu.Inject(sim.Fault{Call: sim.CallRecord, Sticky: true})
	require.Error(t, buf.Fill(1, nil))
	clearFault()
	require.NoError(t, errors.Join(buf.Free(), dev.Synchronize(t.Context())))
	require.Zero(t, gpu.Live().Streams)
}
