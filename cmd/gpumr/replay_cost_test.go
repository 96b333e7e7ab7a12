package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
)

func TestTheSimulatorModelsTheColdPassAndSaysSo(t *testing.T) {
	lines := decoded[replayLine](t, replayOnSim(t, smallLog, "--json", "--resource=direct,async", "-"))
	direct, async := lines[0], lines[1]
	require.Subset(t, direct.ColdCallsByName, lineup.Calls{"Alloc": 2, "Free": 1})
	require.Equal(t, direct.ColdCallsByName.Total(), direct.ColdDriverCalls)
	require.Equal(t, 2, direct.ColdDriverAllocations)
	require.InDelta(t, (2*87+72)*time.Microsecond, *direct.ColdModelledNs, float64(5*time.Microsecond))
	require.Nil(t, direct.ColdMeasuredNs, "the simulator's own time says nothing of a GPU")
	require.EqualValues(t, 5*mib, direct.WarmPeakReserved)
	require.Nil(t, async.ColdModelledNs, "its growth is hidden in the driver")

	table := replayOnSim(t, smallLog, "--resource=direct,async", "-").stdout
	require.Regexp(t, `driver calls +modelled time .*\n  direct +\d+ +0\.25 ms .*\n  async +\d+ +no price`, table)
}

func TestARealDeviceMeasuresTheColdPass(t *testing.T) {
	args := []string{"replay", "--device=stand-in", "--warm-time=0", "--resource=direct", "-"}
	line := decoded[replayLine](t, gpumr(t, smallLog, append(args, "--json")...))[0]
	require.NotNil(t, line.ColdMeasuredNs)
	require.Nil(t, line.ColdModelledNs)
	require.Equal(t, 2, line.ColdDriverAllocations)

	table := gpumr(t, smallLog, args...).stdout
	require.Regexp(t, `(?s)counted on a simulator.*driver calls +measured time`, table)
	require.NotContains(t, table, "modelled")
}
