package trace_test

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/trace"
)

func memoryEvent(ts, args string) string {
	return fmt.Sprintf(`{"ph": "i", "name": "[memory]", "ts": %s, "args": {"Device Type": 1, %s}}`, ts, args)
}

func profileOf(events ...string) string {
	return `{"note": "traceEvents", "other": [{"name": "[memory]"}], "traceEvents": [` + "\n" +
		strings.Join(events, ",\n") + "\n" + `], "traceName": "a\\"}`
}

var sampleProfile = profileOf(
	`{"name": "op \"}]{\\", "args": {"Bytes": "many", "of": "[memory]", "dims": [[1], []]}}`,
	memoryEvent("1700000000000000.002",
		`"Device Id": 1, "Addr": 9007199254740993, "Bytes": -512, "Total Reserved": 8192`),
	memoryEvent("1700000000000000.001",
		`"Device Id": 1, "Addr": 9007199254740993, "Bytes": 512, "Total Allocated": 3584, "Total Reserved": 4096`),
	memoryEvent("1700000000000001", `"Device Id": 1, "Addr": 4096, "Bytes": -1024`),
	memoryEvent("1700000000000001", `"Device Id": 1, "Addr": 18446744073709551104, "Bytes": 256`),
	`{"name": "[OutOfMemory]", "ts": 1.700000000000002e15, "args": {"Device Type": 1, "Device Id": 1, "Bytes": 99}}`,
	`{"name": "[memory]", "ts": 5, "args": {"Device Type": 0, "Device Id": -1, "Addr": 1, "Bytes": 7}}`,
	memoryEvent("3", `"Device Id": 0, "Addr": 64, "Bytes": 64`),
)

func TestProfileIsSortedExactly(t *testing.T) {
	tr := mustRead(t, sampleProfile)
	assert.Equal(t, []string{
		"allocate 1024@0x1000 s0 old", "allocate 512@0x20000000000001 s0", "free 512@0x20000000000001 s0",
		"free 1024@0x1000 s0 old", "allocate 256@0xfffffffffffffe00 s0", "fail 99@0x0 s0",
	}, story(tr))
	assert.Equal(t, []trace.Level{{Bytes: 4096}, {Event: 2, Time: time.Nanosecond, Bytes: 8192}}, tr.Reserved)
	assert.Equal(t, trace.Source{
		TraceEvents: 8, MemoryEvents: 6, GPUMemoryEvents: 5, PeakAllocated: 3584, UnlistedLive: 2048,
	}, tr.Source)
	assert.Equal(t, 1, tr.Device)
	assert.Equal(t, []int{0, 1}, tr.Devices)
	assert.Equal(t, []string{"device 1 was taken because it ran out of memory"}, tr.Warnings)
	checkConversions(t, tr)
}

func TestAnotherDeviceCanBePicked(t *testing.T) {
	tr, err := trace.Read(t.Context(), strings.NewReader(sampleProfile), trace.ReadOptions{Device: new(0)})
	require.NoError(t, err)
	assert.Equal(t, []string{"allocate 64@0x40 s0"}, story(tr))

	_, err = trace.Read(t.Context(), strings.NewReader(sampleProfile), trace.ReadOptions{Device: new(2)})
	require.EqualError(t, err, "there is no data for device 2, only for [0 1]")
	_, err = trace.Read(t.Context(), strings.NewReader(cleanLog), trace.ReadOptions{Device: new(2)})
	require.ErrorContains(t, err, "does not tell devices apart")
}

func TestProfileIsReadAcrossEveryBufferBoundary(t *testing.T) {
	t.Parallel()
	want := story(mustRead(t, sampleProfile))
	for shift := range 250 {
		padded := "{" + strings.Repeat(" ", 64<<10-shift) + sampleProfile[1:]
		require.Equal(t, want, story(mustRead(t, `{"a": 1,`+padded[1:])), shift)
	}
}

func TestProfileWithoutAddressesFreesTheNewestBlockOfASize(t *testing.T) {
	var events []string
	for i, bytes := range []int{8, 8, -8, -4, 0} {
		events = append(events, memoryEvent(fmt.Sprint(i), fmt.Sprintf(`"Bytes": %d`, bytes)))
	}
	tr := mustRead(t, "["+strings.Join(events, ",")+"]")
	require.Equal(t, []string{
		"allocate 4@0x0 s0 old", "allocate 8@0x0 s0", "allocate 8@0x0 s0", "free 8@0x0 s0", "free 4@0x0 s0 old",
	}, story(tr))
	assert.Equal(t, tr.Events[2].Slot, tr.Events[3].Slot)
	assert.False(t, tr.HasAddresses)
	assert.Nil(t, tr.Reserved)
	checkConversions(t, tr)
}

func TestProfileThatBeginsWithAFailureKeepsItsUnlistedMemory(t *testing.T) {
	failure := strings.Replace(memoryEvent("1", `"Bytes": 99, "Total Allocated": 1000`), "memory", "OutOfMemory", 1)
	tr := mustRead(t, profileOf(failure, memoryEvent("2", `"Addr": 8, "Bytes": 8, "Total Allocated": 1008`)))
	assert.EqualValues(t, 1000, tr.Source.UnlistedLive)
}

func TestProfileMayHaveInvalidJSONOutsideItsMemoryEvents(t *testing.T) {
	first, second := memoryEvent("1", `"Addr": 8, "Bytes": 8`), memoryEvent("2", `"Addr": 8, "Bytes": -8`)
	want := mustRead(t, profileOf(`{}`, first, `{}`, `{}`, second, `{}`))
	require.Equal(t, []string{"allocate 8@0x8 s0", "free 8@0x8 s0"}, story(want))
	for _, name := range []string{
		`torch\cuda\__init__.py(219): _lazy_init`, `{"device": "cpu"}(12): run`, "a\x01b", `a"b`, `folder\`, `}]"{`,
	} {
		for _, args := range []string{`{}`, `{"loss": nan, "inputs": [{"a": [1]}, {"b": 2}], "more": {}}`} {
			other := `{"ph": "X", "name": "` + name + `", "pid": 1, "args": ` + args + `}`
			profile := profileOf(other, first, other, other, second, other)
			assert.Equal(t, want, mustRead(t, profile), other)
			assert.Equal(t, want, mustRead(t, strings.ReplaceAll(profile, "\n", "")), other)
		}
		events := strings.Join([]string{`{}`, first, `{}`, `{}`, second, `{}`}, ",")
		around := `{"host": "` + name + `", "traceEvents": [` + events + `], "traceName": "` + name + `"}`
		assert.Equal(t, want, mustRead(t, around), name)
	}
	commaAtEnd := mustRead(t, "["+first+","+second+",\n]")
	assert.Equal(t, story(want), story(commaAtEnd))
	assert.Empty(t, commaAtEnd.Warnings)
}

func TestMemoryEventReadsHoweverItsJSONIsSpelled(t *testing.T) {
	want := story(mustRead(t, profileOf(memoryEvent("1", `"Addr": 8, "Bytes": 4`))))
	for _, event := range []string{
		`{"args": {"Bytes": 4, "Addr": "8", "Device Type": 1}, "ts": "1", "name": "[memory]"}`,
		`{"Name": "[memory]", "TS": 1, "Args": {"Device type": 1, "addr": 8, "bytes": 4}}`,
		`{"name": "\u005bmemory]", "ts": 1, "args": {"Device\u0020Type": 1, "Addr": 8, "Bytes": 4}}`,
		memoryEvent("1", `"Addr": 8, "Bytes": 4, "Device Id": null, "name": "x", "args": {"Bytes": 5}`),
		memoryEvent("1", `"Addr": 8, "Bytes": 4, "note": "`+"\xff"+`", "note": 2`),
		`7, null, "[memory]", [{}], {"name": ["[memory]"], "args": 1}, ` + memoryEvent("1", `"Addr": 8, "Bytes": 4`),
	} {
		assert.Equal(t, want, story(mustRead(t, profileOf(event))), event)
	}
}

// The long string enlarges the decoder's buffer, so that one read holds the numbers and the spaces. Going over the
// spaces for each number would take hours.
func TestProfileWithManyEntriesInOneReadIsNotQuadratic(t *testing.T) {
	const numbers = 500_000
	entries := `"` + strings.Repeat("x", 4<<20) + `",{},` + strings.Repeat("1,", numbers) + strings.Repeat(" ", 8<<20)
	tr := mustRead(t, profileOf(entries+memoryEvent("1", `"Bytes": 8`)))
	assert.Equal(t, numbers+3, tr.Source.TraceEvents)
}

func TestFailedReadOfAProfileIsReportedInItsOwnWords(t *testing.T) {
	start := `{"traceEvents": [{}, {"name": "` + strings.Repeat("x", 1<<20)
	file := io.MultiReader(strings.NewReader(start), iotest.ErrReader(errors.New("the disk failed")))
	_, err := trace.Read(t.Context(), file, trace.ReadOptions{})
	require.EqualError(t, err, "entry 2: the disk failed")
}

func TestProfileCutOffAtAnyByteNeverPassesForWhole(t *testing.T) {
	event := memoryEvent("1", `"Addr": 8, "Bytes": 8`)
	start := `{"traceEvents": [` + event
	rest := `, {"name": "a\q", "args": {"dims": [[1]]}}, ` + strings.Replace(event, "8", "16", 1) + "\n"
	for n := range len(rest) {
		tr := mustRead(t, start+rest[:n])
		require.Len(t, tr.Warnings, 1, rest[:n])
		assert.Contains(t, tr.Warnings[0], "cut off")
	}
}

func TestCutOffProfileWarns(t *testing.T) {
	cut := sampleProfile[:strings.Index(sampleProfile, `{"ph": "i", "name": "[memory]", "ts": 1700000000000001`)]
	// A file system can leave NULs at the end of a file that was being written in a crash.
	for _, file := range []string{cut, cut + "\x00\x00\x00"} {
		tr := mustRead(t, file)
		assert.Len(t, tr.Events, 2)
		require.Len(t, tr.Warnings, 1)
		assert.Contains(t, tr.Warnings[0], "cut off")
	}
}

func TestBadProfileNamesTheCause(t *testing.T) {
	const nameLast = `{"ts": 1, "args": {"Addr": "x", "Device Type": 1, "Bytes": 1}, "name": "[memory]"}`
	for _, c := range [][2]string{
		{`{"segments": []}`, "only as a pickle"},
		{`[{"address": 1, "blocks": []}]`, "only as a pickle"},
		{`{"a": 1}`, "no traceEvents"},
		{profileOf(), "no memory events among its 0"},
		{profileOf(`{"name": "op"}`), "profile_memory=True"},
		{`[{"name": "op", "ts": 1}]`, "profile_memory=True"},
		{`{"traceEvents": [{"na`, "cut off before"},
		{sampleProfile + sampleProfile, "more JSON follows"},
		{"[{}][" + memoryEvent("1", `"Bytes": 1`) + "]", "more JSON follows"},
		{sampleProfile + profileOf(failureEvent("1", `"Bytes": 1`)), "more JSON follows"},
		{profileOf(`{"name": "\q"}`) + sampleProfile, "more JSON follows"},
		{profileOf(memoryEvent("1", `"Bytes": 1.5`)), "entry 1: a memory event's Bytes is a JSON number 1.5"},
		{profileOf(memoryEvent("1", `"Bytes": "1"`)), "Bytes is a JSON string"},
		{profileOf(memoryEvent("1", `"Bytes": 1, "Device Id": {}`)), "Device Id is a JSON object"},
		{profileOf(memoryEvent("1", `"Bytes": 1, "Total Reserved": true`)), "Total Reserved is a JSON bool"},
		{profileOf(`{"name": "[memory]", "ts": 1, "args": [1]}`), "args is a JSON array"},
		{profileOf("{}", memoryEvent("1", `"Bytes": ?`)), "entry 2: a memory event is damaged"},
		{profileOf(failureEvent("1", `"Bytes": ?`)), "entry 1: a memory event is damaged"},
		{profileOf(strings.Replace(memoryEvent("1", `"Bytes": 1`), `ory]"`, "", 1), "{}"), "a memory event is damaged"},
		{profileOf(`{"ph": "X", "na`+"\x00\x00\x00"+`r": 1}`, memoryEvent("1", `"Bytes": 1`)), "has NULs"},
		{profileOf(memoryEvent("1", `"Addr": 1`)), "no usable Bytes"},
		{profileOf(memoryEvent("null", `"Bytes": 1`)), `ts is ""`},
		{profileOf(memoryEvent("1e999", `"Bytes": 1`)), `ts is "1e999"`},
		{profileOf(memoryEvent("1", `"Bytes": 1, "Addr": 1e14`)), `Addr is "1e14"`},
		{profileOf(nameLast), `Addr is "x"`},
	} {
		assert.ErrorContains(t, readError(t, c[0]), c[1])
	}
}
