package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// cardPrices has an Alloc take 1 ms for each MiB, and 10 ms more for each live handle. A Free takes 0.1 ms a MiB.
const cardPrices = `our_call,microseconds,bytes,handles,source
Alloc,1000,1048576,0,my card
Alloc,4000,4194304,0,my card
Alloc,21000,1048576,2,my card
Free,100,1048576,0,my card
Free,400,4194304,0,my card
`

// smallLogOnCard is the time for 2 MiB alone, 3 MiB beside it, and the free of the first.
const smallLogOnCard = (2000 + 13000 + 200) * time.Microsecond

func TestReplayTakesItsPricesFromAFileAndSaysSo(t *testing.T) {
	path := tempFile(t, "card.csv", cardPrices)
	lines := decoded[replayLine](t, replayOnSim(t, smallLog, "--json", "--resource=direct,async", "--prices", path, "-"))
	require.InDelta(t, smallLogOnCard, *lines[0].ColdModelledNs, float64(5*time.Microsecond))
	require.Equal(t, path, *lines[0].Prices)
	require.Len(t, lines[0].PricesLacking, 10)
	require.Nil(t, lines[1].ColdModelledNs)

	published := decoded[replayLine](t, replayOnSim(t, smallLog, "--json", "--resource=direct", "-"))[0]
	require.Equal(t, "published", *published.Prices)
	require.Equal(t, published.ColdCallsByName, lines[0].ColdCallsByName)

	table := replayOnSim(t, cardPrices, "--resource=direct", "--prices=-", tempFile(t, "log.csv", smallLog)).stdout
	require.Regexp(t, `(?s)prices in stdin\.\nTheir source: my card\n.*lacks: NewPage, Map, .* 15\.20 ms`, table)
	require.NotContains(t, table, "published for real GPUs")
}

func TestARealDeviceShowsTheModelOfAPriceFileBesideItsMeasuredTime(t *testing.T) {
	args := []string{"replay", "--device=stand-in", "--warm-time=0", "--resource=direct", "-"}
	require.Nil(t, decoded[replayLine](t, gpumr(t, smallLog, append(args, "--json")...))[0].Prices)

	args = append(args, "--prices", tempFile(t, "card.csv", cardPrices))
	line := decoded[replayLine](t, gpumr(t, smallLog, append(args, "--json")...))[0]
	require.InDelta(t, smallLogOnCard, *line.ColdModelledNs, float64(5*time.Microsecond))
	require.NotNil(t, line.ColdMeasuredNs)
	require.Regexp(t, `modelled time +measured time .*\n  direct +\d+ +15\.20 ms +[\d.,]+ ms`,
		gpumr(t, smallLog, args...).stdout)
}

func TestABadPriceFileStopsTheReplay(t *testing.T) {
	bad := tempFile(t, "bad.csv", cardPrices+"Map,-1,,,\n")
	for path, want := range map[string]string{
		bad: bad + `: line 7: microseconds is "-1"`, bad + ".missing": bad + ".missing", t.TempDir(): t.Name(),
	} {
		out := replayOnSim(t, smallLog, "--prices", path, "-")
		require.Equal(t, exitFailure, out.status)
		require.Contains(t, out.stderr, want)
		require.Empty(t, out.stdout)
	}
}
