package torture

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/ipc"
	"github.com/gpumr/gpumr/mr/mrtest"
)

func TestExportsSurviveEveryFault(t *testing.T) {
	sweepEach(t, func(c *trial) {
		a, _, ok := c.streams()
		x := c.take(3*c.unit, 1, a)
		var export *ipc.Exported
		if !ok || x == nil ||
			!c.try("exporting", func() (err error) { export, err = ipc.Export(c.resource, x.Ptr, a); return err }) {
			return
		}
		c.cleanUps = append(c.cleanUps, export.Close)
		if !c.blocks {
			c.give(x, a)
		}
	}, stacksOf(likeCUDA, "device", "device pool", "paged"))
}

func TestImportsSurviveEveryFault(t *testing.T) {
	t.Parallel()
	for _, st := range stacksOf(likeCUDA, "device pool", "paged") {
		t.Run(st.String(), func(t *testing.T) {
			handle := exportFromAnotherProcess(t, st)
			sweep(t, stack{"device", likeCUDA}, func(c *trial) { importAndRead(c, handle) })
		})
	}
}

// exportFromAnotherProcess returns the handle of a block that holds 7s. A second simulator stands for the process.
func exportFromAnotherProcess(t *testing.T, st stack) ipc.Handle {
	dev, _ := mrtest.Devices(t, st.config)
	owner := built{dev: dev[0], capacity: 13}
	require.NoError(t, owner.build(st))
	s := mrtest.Stream(t, owner.dev)
	buf, err := mr.Make[byte](owner.resource, 3*owner.unit, s)
	require.NoError(t, errors.Join(err, buf.Fill(7, s)))
	export, err := ipc.Export(owner.resource, buf.Ptr(), s)
	require.NoError(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		require.NoError(t, errors.Join(export.Close(), export.Wait(ctx), buf.Free(), owner.close()))
	})
	return export.Handle()
}

func importAndRead(c *trial, handle ipc.Handle) {
	ctx := context.Background()
	a, _, ok := c.streams()
	var imported *ipc.Imported
	open := func() (err error) { imported, err = ipc.Import(ctx, c.dev, handle, a); return err }
	if !ok || !c.try("importing", open) {
		return
	}
	c.cleanUps = append(c.cleanUps, imported.Close)
	shared := block{value: 7}
	shared.Ptr, shared.Layout.Size = imported.Ptr(), imported.Size()
	c.try("reading", func() error { return shared.check(c.gpu, a) })
}
