//go:build !race

package main

// These replay a workload hundreds of times on one goroutine, where the race detector would find nothing in minutes.

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/lineup"
	"github.com/gpumr/gpumr/mr/trace"
)

func TestAdviceHoldsWhenTheWorkRepeats(t *testing.T) {
	log := written(t, trace.GenerateServing(12), trace.RMMLog)
	for _, name := range []string{"pool", "paged"} {
		out := replayOnSim(t, log, "--resource", name, "--min-capacity", "-")
		advice := regexp.MustCompile(`Use ` + name + `: this fits a device of (.*),`).FindStringSubmatch(out.stdout)
		require.NotNil(t, advice, out.stdout)
		again := replayOnSim(t, log, "--resource", name, "--capacity", advice[1], "-")
		require.Zero(t, again.status, again.stderr)
	}
}

func TestASizeOutlastsThePassesThatFoundIt(t *testing.T) {
	t.Parallel()
	// At the smallest size that lasts 64 passes, the paged pool goes on moving memory, and runs out in pass 80.
	tr := trace.GenerateTraining(12)
	log := written(t, tr, trace.RMMLog)
	out := replayOnSim(t, log, "--json", "--min-capacity", "--resource=pool,paged", "-")
	require.Contains(t, out.stderr, "With paged, the size includes a margin of 5%")
	for _, line := range decoded[replayLine](t, out) {
		resource, err := lineup.Named(line.Resource)
		require.NoError(t, err)
		on := lineup.Target{Capacity: *line.MinCapacity}
		_, err = on.Replay(t.Context(), tr, resource, trace.ReplayOptions{WarmPasses: 200})
		require.NoError(t, err, line.Resource)
	}
}

func TestAdviceNamesTheCostOnlyOfAPoolThatGoesOnMovingMemory(t *testing.T) {
	t.Parallel()
	advice := func(log string) string { return replayOnSim(t, log, "--resource=paged", "--min-capacity", "-").stdout }
	training := written(t, trace.GenerateTraining(12), trace.RMMLog)
	require.Regexp(t, `At [\d.]+ GiB, paged spends [\d.]+ ms a warm pass in the driver`, advice(training))

	// This pool moves a great deal in its first warm passes, and then settles.
	settling := logOf("allocate d 3000", "allocate b 100", "free d 3000", "allocate c 5000", "free c 5000")
	require.NotRegexp(t, "spends|margin", advice(settling))
}

func TestAdviceUsesThePriceFile(t *testing.T) {
	log := written(t, trace.GenerateTraining(12), trace.RMMLog)
	dear := tempFile(t, "dear.csv", "our_call,microseconds\nMap,1000000\n")
	out := replayOnSim(t, log, "--resource=paged", "--min-capacity", "--prices", dear, "-")
	require.Regexp(t, `paged spends [\d,]+,\d{3}\.\d\d ms a warm pass`, out.stdout)
}
