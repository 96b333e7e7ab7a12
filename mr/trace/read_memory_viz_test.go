package trace_test

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

// paddedBase64 encodes a pickle as PyTorch does, with one to three NULs after it.
func paddedBase64(snapshot string) string {
	return base64.StdEncoding.EncodeToString([]byte(snapshot + strings.Repeat("\x00", 3-len(snapshot)%3)))
}

func memoryVizPage(snapshots ...string) string {
	var files []string
	for _, snapshot := range snapshots {
		files = append(files, fmt.Sprintf(`{"name": "run.pickle", "base64": %q}`, paddedBase64(snapshot)))
	}
	return "\n<!DOCTYPE html>\n<html><script>\nconst local_files = [" + strings.Join(files, ", ") + "]\n</script>\n"
}

func TestMemoryVizPageReadsAsItsSnapshot(t *testing.T) {
	want, page := mustRead(t, sampleSnapshot), memoryVizPage(sampleSnapshot)
	unpadded := base64.StdEncoding.EncodeToString([]byte(sampleSnapshot))
	for name, file := range map[string]string{
		"plain":            page,
		"gzip":             gzipped(page),
		"UTF-16":           asUTF16(page, unicode.LittleEndian),
		"saved by browser": "<!-- saved from url=(0005)a.htm -->" + page,
		"compact":          `<html><script>files=[{"base64":"` + unpadded + `","name":"a"}]`,
		"another base64":   `<html><script>icon = {"base64": "iVBORw0K"}</script>` + page,
	} {
		assert.Equal(t, want, mustRead(t, file), name)
	}
	for shift := range 100 {
		require.Equal(t, want, mustRead(t, "<html>"+strings.Repeat(" ", 64<<10-60-shift)+page), shift)
	}
	large := generators(t)["snapshot"](5000)
	assert.Equal(t, mustRead(t, large), mustRead(t, gzipped(memoryVizPage(large))))
}

func TestMemoryVizPageOfSeveralSnapshotsGivesTheFirst(t *testing.T) {
	tr := mustRead(t, memoryVizPage(pySnapshot(nil, pyEntry("alloc", 8, 8)), sampleSnapshot, sampleSnapshot))
	assert.Equal(t, []string{"allocate 8@0x8 s0"}, story(tr))
	require.Len(t, tr.Warnings, 1)
	assert.Contains(t, tr.Warnings[0], "only the first was read")
}

func TestBadMemoryVizPageNamesTheCause(t *testing.T) {
	page := memoryVizPage(sampleSnapshot)
	for n := 400; n < 404; n++ {
		assert.Regexp(t, "the page's snapshot: .*cut off", readError(t, page[:n]))
	}
	require.ErrorContains(t, readError(t, page[:400]+"?"+page[401:]), "illegal base64")
	require.ErrorContains(t, readError(t, memoryVizPage("\x80\x02cos\nsystem\n.")), "code is never run")
}
