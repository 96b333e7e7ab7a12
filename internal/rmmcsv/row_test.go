package rmmcsv

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAppend(t *testing.T) {
	at := TimeOfDay(time.Date(2020, 1, 2, 14, 3, 7, 120455999, time.FixedZone("", 3600)))
	row := Row{Time: at + 2*Day, Action: Failure, Size: 90, Stream: NilStream}
	assert.Equal(t, "0,14:03:07.120455,allocate failure,0x0,90,0xffffffffffffffff\n", string(Append(nil, row)))
}

func TestParsersRefuseWhatIsNotTheirs(t *testing.T) {
	for _, field := range []string{"", "0x", "-1", "1:2", "1:2:", "1:2:3.", "100:2:3", "1.2.3", "1:2:3:4:5", "frees"} {
		_, isTime := new(TimeParser).Parse(field)
		_, isHandle := ParseHandle(field)
		_, isAction := ParseAction(field)
		assert.False(t, isTime || isHandle || isAction, field)
	}
	handle, ok := ParseHandle("(nil)")
	assert.True(t, ok && handle == 0)
}

func FuzzRowRoundTrip(f *testing.F) {
	f.Add(int64(86399_999999), uint8(1), uint64(0x7f3a40000000), NilStream)
	f.Add(int64(-5), uint8(2), uint64(0), uint64(0))
	f.Fuzz(func(t *testing.T, micros int64, action uint8, pointer, stream uint64) {
		at := time.Duration(micros%1e12) * time.Microsecond
		want := Row{Time: at, Action: Action(action % 3), Pointer: pointer, Stream: stream}
		fields := strings.Split(strings.TrimSpace(string(Append(nil, want))), ",")
		var got Row
		var ok [4]bool
		got.Time, ok[0] = new(TimeParser).Parse(fields[1])
		got.Action, ok[1] = ParseAction(fields[2])
		got.Pointer, ok[2] = ParseHandle(fields[3])
		got.Stream, ok[3] = ParseHandle(fields[5])
		require.NotContains(t, ok, false)
		require.Zero(t, (got.Time-want.Time)%Day)
		got.Time = want.Time
		require.Equal(t, want, got)
	})
}

func TestTimeParserGivesTheSameWhateverCameBefore(t *testing.T) {
	const second = 4*time.Hour + 3*time.Minute + 7*time.Second
	times := map[string]time.Duration{ // or zero if the field is no time
		"04:03:07.120455": second + 120455*time.Microsecond,
		"04:03:07:120455": second + 120455*time.Microsecond,
		"04:03:07,120455": second + 120455*time.Microsecond,
		"04:03:07.000009": second + 9*time.Microsecond,
		"04:03:08.000009": second + time.Second + 9*time.Microsecond,
		"4:3:7.120000001": second + 120000001,
		"4:3:7.120000002": second + 120000002,
		"04:03:07.5":      second + time.Second/2,
		"04:03:07":        second,
		"04:03:07.-00001": 0,
		"25:61:00.000000": 0,
	}
	for before := range times {
		for field, want := range times {
			var parser TimeParser
			parser.Parse(before)
			got, ok := parser.Parse(field)
			require.Equal(t, want != 0, ok, "%s after %s", field, before)
			if ok {
				require.Equal(t, want, got, "%s after %s", field, before)
			}
		}
	}
}
