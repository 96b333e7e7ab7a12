package trace_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/gpumr/gpumr/mr/trace"
)

const (
	logHeader = "Thread,Time,Action,Pointer,Size,Stream\n"
	cleanLog  = logHeader + `7,14:03:07.120455,allocate,0x7f0000,4096,0
7,14:03:07.120502,allocate failure,(nil),90000000000,0x55e2f0
7,14:03:07.120550,allocate,0x9a0000,1048576,0x55e2f0
7,14:03:07.120611,free,0x7f0000,4096,0x55e2f0
`
)

// story lists a trace's events, as in "allocate 512@0x1000 s0".
func story(tr *trace.Trace) (lines []string) {
	for _, e := range tr.Events {
		line := fmt.Sprintf("%v %d@%#x s%d", e.Action, e.Size, e.Addr, e.Stream)
		if e.Preexisting {
			line += " old"
		}
		lines = append(lines, line)
	}
	return lines
}

func readError(t *testing.T, data string) error {
	t.Helper()
	tr, err := trace.Read(t.Context(), strings.NewReader(data), trace.ReadOptions{Name: "in"})
	require.Error(t, err)
	require.Nil(t, tr)
	return err
}

func gzipped(data string) string {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, _ = w.Write([]byte(data)) // a buffer cannot fail
	_ = w.Close()
	return out.String()
}

func editingRows(edit func(fields []string) []string) func(string) string {
	return func(text string) string {
		var out strings.Builder
		for line := range strings.Lines(text) {
			out.WriteString(strings.Join(edit(strings.Split(strings.TrimSpace(line), ",")), ",") + "\n")
		}
		return out.String()
	}
}

func replacing(pairs ...string) func(string) string { return strings.NewReplacer(pairs...).Replace }

func asUTF16(text string, order unicode.Endianness) string {
	// A buffer cannot fail, and UTF-16 has every character.
	encoded, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(text, "\n", "\r\n"))
	return encoded
}

// savedForms has the documented ways to save a log, each as a function of the log as RMM writes it.
var savedForms = map[string]func(log string) string{
	"gzip":                gzipped,
	"byte-order mark":     func(log string) string { return "\uFEFF" + log },
	"UTF-16LE":            func(log string) string { return asUTF16(log, unicode.LittleEndian) },
	"UTF-16BE in gzip":    func(log string) string { return gzipped(asUTF16(log, unicode.BigEndian)) },
	"CRLF":                replacing("\n", "\r\n"),
	"CR":                  replacing("\n", "\r"),
	"semicolons":          replacing(",", ";", ".", ","),
	"tabs":                replacing(",", "\t"),
	"bars":                replacing(",", "|"),
	"spaces":              replacing(",", " , "),
	"upper case":          strings.ToUpper,
	"blank rows":          replacing("\n", "\n\n,,,,,\n  \n"),
	"title":               func(log string) string { return "[run 5] Size, by \"pointer\n\n" + log },
	"no final newline":    strings.TrimSpace,
	"trailing separators": replacing("\n", ",,\n"),
	"quotes":              editingRows(func(f []string) []string { return []string{`"` + strings.Join(f, `","`) + `"`} }),
	"reversed columns":    editingRows(func(f []string) []string { slices.Reverse(f); return f }),
	"extra column":        editingRows(func(f []string) []string { return slices.Insert(f, 0, `"a,b"`) }),
	"spreadsheet numbers": replacing("4096,0\n", "4096.0,0\n", ",4096,", ",4.096E+03,", ",1048576,", `,"1,048,576",`),
	"data frame numbers": editingRows(func(f []string) []string {
		if f[4] != "Size" {
			f[4] += ".0"
		}
		return f
	}),
	"RMM 22.04": replacing("(nil)", "0x0", ",0\n", ",0x0\n"),
	"RMM 0.15":  replacing(".", ":", "0x55e2f0", "5628656"),
	"RMM 0.13": editingRows(func(f []string) []string {
		f[1] = strings.Replace(f[1], ".", ":", 1)
		return f[1:]
	}),
}

func TestLogsAsPeopleSaveThem(t *testing.T) {
	want := mustRead(t, cleanLog)
	require.Equal(t, []string{
		"allocate 4096@0x7f0000 s0", "fail 90000000000@0x0 s1", "allocate 1048576@0x9a0000 s1", "free 4096@0x7f0000 s1",
	}, story(want))
	require.Equal(t, 156*time.Microsecond, want.Summary().Duration)

	for name, save := range savedForms {
		text := save(cleanLog)
		require.NotEqual(t, cleanLog, text, name)
		got := mustRead(t, text)
		assert.Equal(t, story(want), story(got), name)
		assert.Equal(t, want.Summary(), got.Summary(), name)
		assert.Equal(t, want.Streams, got.Streams, name)
		assert.Empty(t, got.Warnings, name)
	}
}

func TestLogCutOffAnywhereInItsLastRowWarns(t *testing.T) {
	for _, last := range []string{"7,14:03:08.000000,free,0x9a0000,1048576,0x55e2f0", `"7","14:03:08.000000"`} {
		for n := 1; n < len(last); n++ {
			tr := mustRead(t, cleanLog+last[:n])
			assert.Equal(t, story(mustRead(t, cleanLog)), story(tr)[:4], last[:n])
			require.Len(t, tr.Warnings, 1, last[:n])
			assert.Regexp(t, "^line 6 .*cut off", tr.Warnings[0])
		}
	}
}

func TestLastStreamIsDoubtedOnlyIfAnotherBeginsWithIt(t *testing.T) {
	const row = "1,0:0:0,allocate failure,0,1,"
	for _, c := range []struct {
		earlier, last string
		doubted       bool
	}{
		{"0x1f", "0x1", true}, {"0X1F", "0X1", true}, {"31", "3", true}, {"0xffffffffffffffff", "0", true},
		{"0x21", "0x1", false}, {"0x1", "0x1f", false}, {"0", "0", false}, {"0", "0xffffffffffffffff", false},
	} {
		tr := mustRead(t, logHeader+row+c.earlier+"\n"+row+c.last+"\n"+row+c.last)
		assert.Equal(t, c.doubted, tr.Warnings != nil, c)
	}
}

func TestCutOffGzipGivesTheRowsBeforeTheCut(t *testing.T) {
	packed := gzipped(generatedLog(5000))
	whole, cut := mustRead(t, packed), mustRead(t, packed[:len(packed)/2])
	require.Greater(t, len(cut.Events), 2000)
	assert.Equal(t, whole.Events[:len(cut.Events)], cut.Events)
	assert.Contains(t, cut.Warnings, "the gzip data is cut off; the trace has what came before")

	damaged := []byte(packed)
	damaged[len(damaged)-6]++
	assert.ErrorIs(t, readError(t, string(damaged)), gzip.ErrChecksum)
}

func TestLogOdditiesAreRepairedWithAWarning(t *testing.T) {
	const a, f = "1,00:00:00.0,allocate,", "1,00:00:00.0,free,"
	for _, c := range []struct {
		rows, warning string
		story         []string
	}{
		{f + "0x20,8,0\n" + a + "0x20,4,0\n" + f + "0x10,2,0", "", []string{
			"allocate 2@0x10 s0 old", "allocate 8@0x20 s0 old", "free 8@0x20 s0 old",
			"allocate 4@0x20 s0", "free 2@0x10 s0 old",
		}},
		{a + "0,0,0\n" + a + "(nil),0,0\n" + f + "0x0,0,0", "", nil},
		{a + "0,8,0\n" + a + "0,9,0", "a null pointer, and was left out (and 1 more like it)", nil},
		{a + "0x10,8,0\n" + a + "0x10,4,0", "line 3 allocates an address that is still live", []string{
			"allocate 8@0x10 s0", "free 8@0x10 s0", "allocate 4@0x10 s0",
		}},
		{a + "0x10,8,0\n" + f + "0x10,4,0", "line 3 frees another size", []string{
			"allocate 8@0x10 s0", "free 8@0x10 s0",
		}},
		{a + "0x10,8,0\n" + f + "0x10,8,0\n" + f + "0x10,8,0", "line 4 frees an address that is already free", []string{
			"allocate 8@0x10 s0 old", "allocate 8@0x10 s0", "free 8@0x10 s0", "free 8@0x10 s0 old",
		}},
		{"1,03:07.1,allocate,0x10,8,0", "line 2 has a time that is not", []string{"allocate 8@0x10 s0"}},
		{logHeader + a + "0x10,8,0xffffffffffffffff", "line 2 repeats the header", []string{"allocate 8@0x10 s-1"}},
		{"\uFEFF" + logHeader, "line 2 repeats the header", nil},
		{"1,0:0:0,allocate failure,0,18446744073709551615,0", "", []string{"fail 9223372036854775807@0x0 s0"}},
		{a + "0x10,8,2\n2,0:0:0,allocate,0x20,8,2\n" + f + "0x20,8,2", "", []string{
			"allocate 8@0x10 s0", "allocate 8@0x20 s1", "free 8@0x20 s0",
		}},
	} {
		tr := mustRead(t, logHeader+c.rows+"\n")
		assert.Equal(t, c.story, story(tr), c.rows)
		if c.warning == "" {
			assert.Empty(t, repairsOf(tr), c.rows)
		} else if assert.Len(t, repairsOf(tr), 1, c.rows) {
			assert.Contains(t, tr.Warnings[0], c.warning)
		}
		checkConversions(t, tr)
	}
	assert.Contains(t, mustRead(t, "action,pointer,size\nfree,1,1\n").Warnings[0], "no column named stream")
}

func TestLogTimeWrapsAtMidnightAndNeverStepsBack(t *testing.T) {
	text := logHeader
	for i, clock := range []string{"23:59:59.5", "00:00:00.5", "23:59:59.9", "00:00:01.5", "15:00:00.5"} {
		text += fmt.Sprintf("1,%s,allocate,%d,1,0\n", clock, i+1)
	}
	var times []time.Duration
	for _, e := range mustRead(t, text).Events {
		times = append(times, e.Time)
	}
	assert.Equal(t, []time.Duration{0, time.Second, time.Second, 2 * time.Second, 15*time.Hour + time.Second}, times)
}

func TestBadTextNamesTheLineAndTheCause(t *testing.T) {
	const static = "id,lower,upper,size\n"
	const huge = "1,0:0:0,allocate,1,2000000000000000000,0\n1,0:0:0,allocate,2,2000000000000000000,0\n"
	for text, want := range map[string]string{
		"title\n\n" + cleanLog + "\n1,0:0:0,grow,1,1,0":        `in: line 9: action is "grow"`,
		logHeader + "1,0:0:0,free,7f00,1,0\n":                  `line 2: pointer is "7f00"`,
		logHeader + "1,0:0:0,free,1,-1,0\n":                    `line 2: size is "-1"; want at least 0`,
		logHeader + "1,0:0:0,free,1,1.05E+06,0\n":              `line 2: size is "1.05E+06"`,
		logHeader + "1,0:0:0,free,1,1.000,0\n":                 `line 2: size is "1.000"`,
		logHeader + "1,0:0:0,free,1,1,024,0\n":                 "line 2: 7 fields, but the header has 6",
		logHeader + "1,0:0:0,free,1\n":                         "line 2: 4 fields",
		logHeader + "1,\"0:0:0,free,1,1,0\n1,0:0:0,free,2,1,0": `line 2: extraneous or missing "`,
		logHeader + huge:                                       "line 3 brings the live memory above",
		"Thread,Action,Size\n":                                 "line 1: the header has no column named pointer",
		"action,pointer,size,SIZE\n":                           `line 1: the header repeats the column "size"`,
		"action,pointer,size,a\"b\n":                           `line 1: bare "`,
		"\"action,pointer,size\"\n\"free,1,1\"\n":              "unknown format",
		"\"action,note\",pointer,size\nfree,1,1\n":             "line 1: the header has no column named action",
		"id,lower,upper,end,size\n":                            `repeats the column "end"`,
		static + "a,5,4,1\n":                                   `line 2: upper is "4"`,
		" \n":                                                  "the file is empty",
		"hello\x1b\n":                                          `unknown format, starting "hello\x1b"`,
		"PK\x03\x04":                                           "a zip archive",
		gzipped(gzipped(cleanLog)):                             "gzipped twice",
		"\x1f\x8b\x08":                                         "gzip header",
	} {
		assert.ErrorContains(t, readError(t, text), want)
	}
}

func TestLinesAreCountedAcrossQuotedAndPlainRows(t *testing.T) {
	const rows = "free,1,1,\"two\nlines\"\n\nallocate,1,1,plain\r\n"
	events := mustRead(t, "action,pointer,size,note\n"+strings.Repeat(rows, 3000)).Events[1:]
	require.Len(t, events, 6000)
	for i, e := range events {
		require.EqualValues(t, 2+i/2*4+i%2*3, e.Row)
	}
}

func TestStaticProblemsFreeBeforeTheyAllocate(t *testing.T) {
	want := []string{
		"allocate 4@0x0 s0", "allocate 2@0x0 s0", "free 4@0x0 s0",
		"allocate 8@0x0 s0", "free 8@0x0 s0", "free 2@0x0 s0",
	}
	for text, warning := range map[string]string{
		"id,lower,upper,size\nb,3,9,8\na,0,3,4\nc,0,9,2\n":                "",
		"size;end;start;buffer_id\n8;8;3;b\n4;2;0;a\n2;8;0;c\n":           "",
		"id,lower,upper,size\nb,3,9,8\na,0,3,4\nc,0,9,2":                  "line 4 has no line ending",
		"id,lower,upper,size\nb,3,9,8\na,0,3,4\nc,0,9,2\nTotal,3,21,14\n": "line 5 holds the totals",
		"id,lower,upper,size\nb,3,9,8\na,0,3,4\nc,0,9,2\nTotal,,,14\n":    "line 5 holds the totals",
		"id,lower,upper,size\nb,3,9,8\na,0,3,4\nc,0,9,2\nd,1,1,5\n":       "line 5 is live for no time",
		"id,lower,upper,size,gaps\nb,3,9,8,4-5\na,0,3,4,\nc,0,9,2,\n":     "line 2 has gaps",
		"id,lower,upper,size,alignment\nb,3,9,8,3\na,0,3,4,1\nc,0,9,2,\n": "line 2 has an alignment",
	} {
		tr := mustRead(t, text)
		assert.Equal(t, want, story(tr), text)
		assert.Equal(t, 9*time.Microsecond, tr.Summary().Duration)
		assert.Equal(t, warning == "", tr.Warnings == nil, text)
		assert.Contains(t, strings.Join(tr.Warnings, ""), warning)
		assert.False(t, tr.HasAddresses)
	}
	aligned := mustRead(t, "id,lower,upper,size,alignment\na,0,1,8,4096\nb,1,2,8,1\n").Events
	assert.Equal(t, []int{4096, 4096, 0}, []int{aligned[0].Align(), aligned[1].Align(), aligned[2].Align()})
	assert.Empty(t, mustRead(t, "id,lower,upper,size\n").Events)
}
