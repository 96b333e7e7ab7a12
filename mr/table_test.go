package mr_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
)

func TestABlockTableAgreesWithAList(t *testing.T) {
	type block = mr.Block[device.Ptr]
	const space = 1 << 20
	random := rand.New(rand.NewPCG(1, 2))
	var table mr.BlockTable[device.Ptr, int]
	var live []block
	for range 20_000 {
		b := block{Ptr: device.Ptr(1 + random.IntN(space)), Layout: mr.Layout{Size: 1 + random.IntN(1<<random.IntN(15))}}
		overlapped := slices.IndexFunc(live, func(o block) bool {
			return b.Ptr < o.Ptr+device.Ptr(o.Layout.Size) && o.Ptr < b.Ptr+device.Ptr(b.Layout.Size)
		})
		if overlapped < 0 {
			table.Add(b.Ptr, b.Layout, int(b.Ptr))
			live = append(live, b)
		} else {
			require.NoError(t, table.Free(live[overlapped].Ptr, live[overlapped].Layout, nil))
			live = slices.Delete(live, overlapped, overlapped+1)
		}

		p := device.Ptr(random.IntN(space))
		got, note, found := table.Lookup(p)
		i := slices.IndexFunc(live, func(o block) bool { return p-o.Ptr < device.Ptr(o.Layout.Size) })
		if require.Equal(t, i >= 0, found); found {
			require.True(t, got == live[i] && note == int(got.Ptr))
		}
	}
	require.ElementsMatch(t, live, table.Blocks())
	require.Equal(t, len(live), table.Stats().Blocks.Current)
}

func TestABlockTableRefusesBadFreesAndKeepsABlockWhoseFreeFails(t *testing.T) {
	var table mr.BlockTable[device.Ptr, string]
	l, failure := mr.Layout{Size: 100}, errors.New("on purpose")
	table.Add(256, l, "note")
	require.ErrorIs(t, table.Free(257, l, nil), mr.ErrInvalidPointer)
	require.ErrorIs(t, table.Free(256, mr.Layout{Size: 1000}, nil), mr.ErrInvalidLayout)
	require.ErrorIs(t, table.Free(256, l, func(string, mr.Uses) error { return failure }), failure)
	require.ErrorIs(t, table.Stats().CheckClose("table"), mr.ErrLiveBlocks)
	require.NoError(t, table.Free(256, l, func(note string, _ mr.Uses) error {
		require.Equal(t, "note", note)
		return nil
	}))
	require.ErrorIs(t, table.Free(256, l, nil), mr.ErrInvalidPointer)
	require.NoError(t, table.Stats().CheckClose("table"))
	require.Zero(t, testing.AllocsPerRun(100, func() {
		table.Add(256, l, "")
		_ = table.Free(256, l, nil)
	}))
}
