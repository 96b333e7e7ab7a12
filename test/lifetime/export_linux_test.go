package lifetime

// An export keeps a block's bytes until it ends, and nothing keeps it from ending.

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/driver/sim"
	"github.com/gpumr/gpumr/mr/ipc"
)

func TestGuardLeavesAnExportedBufferIntact(t *testing.T) {
	r := newRig(t, sim.Config{})
	p := r.pool()
	guard := adapt.Guard(p)
	b := newBuffer(t, guard, 4, r.s)
	must.Do(b.Fill(1, r.s))
	exported := r.view(b.Ptr(), 4)
	export := closing(t, must.Get(ipc.Export(guard, b.Ptr(), r.s)))

	require.NoError(t, b.Free())
	require.EqualValues(t, 1, firstByte(t, exported, r.s))
	require.NoError(t, export.Close())
	require.Zero(t, p.Stats().Live.Current)
}

func TestImporterOnALostDeviceLetsTheExportEnd(t *testing.T) {
	owner, importer := newRig(t, sim.Config{}), newRig(t, sim.Config{})
	p := owner.pagedPool()
	b := newBuffer(t, p, 4*mib, nil)
	export := must.Get(ipc.Export(p, b.Ptr(), nil))
	imported := must.Get(ipc.Import(t.Context(), importer.dev, export.Handle(), importer.s))
	importer.gpu.Inject(sim.Fault{Lost: true})
	if err := imported.Close(); err != nil {
		require.ErrorIs(t, err, mr.ErrDeviceLost)
	}

	// With no import left, Close ends the export before it returns.
	require.NoError(t, errors.Join(export.Close(), b.Free(), p.Trim(t.Context(), 0)))
	require.Zero(t, p.Stats().Reserved.Current, "the export still holds the block")
	require.NoError(t, export.Wait(t.Context()))
}
