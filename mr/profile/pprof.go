package profile

import (
	"errors"
	"io"
	"runtime"
	"strconv"
	"time"

	pprof "github.com/google/pprof/profile"
)

// Write writes the profile for go tool pprof, which needs no binary to read it. It has the four sample types of Go's
// heap profile, and the tags "label", "kind" and "device". Stacks end at the call into this library.
func (p *Profile) Write(w io.Writer) error {
	if w == nil {
		return errors.New("the writer for the profile is nil")
	}
	out := &encoder{functions: map[function]*pprof.Function{}, locations: map[location]*pprof.Location{}}
	out.Profile = &pprof.Profile{
		SampleType: []*pprof.ValueType{
			{Type: "alloc_objects", Unit: "count"}, {Type: "alloc_space", Unit: "bytes"},
			{Type: "inuse_objects", Unit: "count"}, {Type: "inuse_space", Unit: "bytes"},
		},
		DefaultSampleType: "inuse_space",
		PeriodType:        &pprof.ValueType{Type: "space", Unit: "bytes"},
		TimeNanos:         time.Now().UnixNano(),
		Mapping:           []*pprof.Mapping{{ID: 1, HasFunctions: true, HasFilenames: true, HasLineNumbers: true}},
	}
	for _, s := range p.copySites() {
		out.add(s)
	}
	return out.Write(w)
}

type (
	function struct{ name, file string }
	location struct {
		function
		line int
	}
)

type encoder struct {
	*pprof.Profile
	functions map[function]*pprof.Function
	locations map[location]*pprof.Location
}

func (e *encoder) add(s site) {
	out := &pprof.Sample{
		Value: []int64{s.allocated.blocks, s.allocated.bytes, s.inUse.blocks, s.inUse.bytes},
		Label: map[string][]string{"kind": {s.kind.String()}},
	}
	if s.label != "" {
		out.Label["label"] = []string{s.label}
	}
	if s.device >= 0 {
		out.Label["device"] = []string{strconv.Itoa(s.device)}
	}
	for _, frame := range s.pcs.Frames() {
		out.Location = append(out.Location, e.locate(frame))
	}
	e.Sample = append(e.Sample, out)
}

func (e *encoder) locate(frame runtime.Frame) *pprof.Location {
	at := location{function{frame.Function, frame.File}, frame.Line}
	if e.functions[at.function] == nil {
		f := &pprof.Function{ID: uint64(len(e.Function) + 1), Name: at.name, SystemName: at.name, Filename: at.file}
		e.functions[at.function], e.Function = f, append(e.Function, f)
	}
	if e.locations[at] == nil {
		l := &pprof.Location{
			ID: uint64(len(e.Location) + 1), Mapping: e.Mapping[0],
			Line: []pprof.Line{{Function: e.functions[at.function], Line: int64(at.line)}},
		}
		e.locations[at], e.Location = l, append(e.Location, l)
	}
	return e.locations[at]
}
