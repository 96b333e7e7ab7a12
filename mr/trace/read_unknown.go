package trace

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"

	"github.com/gpumr/gpumr/mr/trace/internal/unpack"
)

// This file words the refusals of files that are no trace. Each says what the file is, if its start tells, and what to
// give instead.

const formatsRead = "gpumr reads PyTorch's memory snapshots and profiler traces, and CSV with the header " +
	"Thread,Time,Action,Pointer,Size,Stream (RMM's log) or id,lower,upper,size (minimalloc)"

// rmmDebugLine matches the start of a line of RMM's debug log, which has the thread, the time and the level.
var rmmDebugLine = regexp.MustCompile(`^\s*\[ *\d+\]\[\d\d:\d\d:\d\d:\d+\]\[\w+ *\]`)

// unknownFormat explains why a file that starts with head is no trace.
func unknownFormat(head []byte) error {
	if blank := len(bytes.TrimSpace(head)) == 0; blank && len(head) == unpack.PeekSize {
		return fmt.Errorf("%w: the first %d bytes of the file are blank", ErrTooLarge, len(head))
	} else if blank {
		return errors.New("the file is empty")
	}
	for _, other := range [...]struct{ magic, advice string }{
		{"PK\x03\x04", "a zip archive, such as a workbook or a file from torch.save; extract or export the trace"},
		{"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"},
		{"\xfd7zXZ", "compressed with xz; unpack it first"},
		{"BZh", "compressed with bzip2; unpack it first"},
		{"\x1f\x8b", "gzipped twice; unpack it first"},
		{"version https://git-lfs", "a Git LFS pointer; fetch the real file with git lfs pull"},
		{"Event Type,Device ID,", "the event log of RMM before 0.15; record one with the logging resource adaptor"},
	} {
		if bytes.HasPrefix(head, []byte(other.magic)) {
			return errors.New("the file is " + other.advice)
		}
	}
	if rmmDebugLine.Match(head) || bytes.Contains(head, []byte("RMM LOG BEGIN")) {
		return errors.New("the file is RMM's debug log, which is no trace; RMM's logging adaptor writes the trace " +
			"(logging_resource_adaptor, or rmm.enable_logging in Python); " + formatsRead)
	}
	first, _, _ := bytes.Cut(bytes.TrimSpace(head), []byte("\n"))
	return fmt.Errorf("unknown format, starting %.40q; %s", first, formatsRead)
}

// unknownJSON explains what JSON that starts with head is, given that it is no profiler trace.
func unknownJSON(head []byte) error {
	has := func(key string) bool { return bytes.Contains(head, []byte(`"`+key+`"`)) }
	switch {
	case has("segments") || has("device_traces") || has("blocks") && has("address"):
		return errors.New("the file is a memory snapshot as JSON; a snapshot is read only as a pickle")
	case has("allocator_ref"):
		return errors.New("the file is Umpire's replay log, which is not read; " + formatsRead)
	}
	return errors.New("the JSON is no profiler trace, since it has no traceEvents array; " + formatsRead)
}
