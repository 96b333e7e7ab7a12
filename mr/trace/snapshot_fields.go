package trace

import (
	"fmt"
	"slices"

	"github.com/gpumr/gpumr/mr/trace/internal/pickle"
)

// The memo lets a small pickle name one object any number of times. A walk may therefore visit at most
// freeVisits items plus maxVisitRatio times as many as the pickle holds. Real snapshots need under 4 times.
const (
	freeVisits    = 16 << 20
	maxVisitRatio = 8
)

// snapshotFields reads typed fields from a snapshot's dicts. The first failure stays in err, so that callers check
// once for each object.
type snapshotFields struct {
	doc     *pickle.Doc
	builder *builder
	key     snapshotKeys
	err     error

	visitsLeft int
	converted  []int32 // by container: one more than the id of the frame or stack that it became
	frameIDs   map[[3]pickle.Value]int32
	labelIDs   map[pickle.Value]int32
	scratch    []int32
}

// snapshotKeys are the strings that are looked up for every block, entry or frame.
type snapshotKeys struct {
	action, addr, address, size, requestedSize, realSize, stream, time, state, history pickle.Value
	frames, filename, name, line, userMetadata, compileContext                         pickle.Value
}

func newSnapshotFields(doc *pickle.Doc, b *builder) *snapshotFields {
	k, frames := doc.Key, min(doc.Containers()/2, 400) // enough for most small files
	b.frames.values = make([]Frame, 0, frames)
	return &snapshotFields{
		doc: doc, builder: b,
		key: snapshotKeys{
			action: k("action"), addr: k("addr"), address: k("address"), size: k("size"), stream: k("stream"),
			requestedSize: k("requested_size"), realSize: k("real_size"), time: k("time_us"), state: k("state"),
			history: k("history"), frames: k("frames"), filename: k("filename"), name: k("name"), line: k("line"),
			userMetadata: k("user_metadata"), compileContext: k("compile_context"),
		},
		visitsLeft: freeVisits + maxVisitRatio*doc.Size(),
		converted:  make([]int32, doc.Containers()),
		frameIDs:   make(map[[3]pickle.Value]int32, frames),
		labelIDs:   map[pickle.Value]int32{pickle.None: 0, k("N/A"): 0},
	}
}

func (f *snapshotFields) fail(format string, args ...any) {
	if f.err == nil {
		f.err = fmt.Errorf(format, args...)
	}
}

// visit charges for reading a dict, and reports whether to go on.
func (f *snapshotFields) visit(dict pickle.Value) bool {
	if !dict.IsDict() {
		f.fail("expected a dict")
	} else if f.visitsLeft -= 1 + len(f.doc.Items(dict)); f.visitsLeft < 0 {
		f.fail("%w: the snapshot's shared objects expand it more than %d times", ErrTooLarge, maxVisitRatio)
	}
	return f.err == nil
}

// list returns the items of a field that may be missing.
func (f *snapshotFields) list(dict, key pickle.Value) []pickle.Value {
	v := f.doc.Get(dict, key)
	if v != pickle.None && !v.IsList() {
		f.fail("%s is not a list", f.doc.Text(key))
		return nil
	}
	return f.doc.Items(v)
}

// optional returns an integer field, or fallback if it is missing.
func (f *snapshotFields) optional(dict, key pickle.Value, fallback int64) int64 {
	v := f.doc.Get(dict, key)
	if v == pickle.None {
		return fallback
	}
	n, ok := f.doc.Int(v)
	if !ok {
		f.fail("%s is not a 64-bit integer", f.doc.Text(key))
	}
	return n
}

func (f *snapshotFields) required(dict, key pickle.Value) int64 {
	n, ok := f.doc.Int(f.doc.Get(dict, key))
	if !ok {
		f.fail("%s is missing or not a 64-bit integer", f.doc.Text(key))
	}
	return n
}

func (f *snapshotFields) size(dict, key pickle.Value) int64 {
	n := f.required(dict, key)
	if n < 0 || n > maxLive {
		f.fail("%s is %d, which is not a size", f.doc.Text(key), n)
	}
	return n
}

// stack returns the Event.Stack for a dict's frames. It converts each shared list and frame once.
func (f *snapshotFields) stack(dict pickle.Value) int32 {
	frames := f.list(dict, f.key.frames)
	if len(frames) == 0 {
		return 0
	}
	id := &f.converted[f.doc.Get(dict, f.key.frames).Index()]
	if *id == 0 {
		ids := slices.Grow(f.scratch[:0], len(frames))[:len(frames)]
		for i, frame := range frames {
			if !frame.IsDict() {
				f.fail("a frame is not a dict")
				return 0
			}
			if f.converted[frame.Index()] == 0 {
				f.converted[frame.Index()] = 1 + f.frame(frame)
			}
			ids[i] = f.converted[frame.Index()] - 1
		}
		*id, f.scratch = 1+f.builder.stack(ids), ids
	}
	return *id - 1
}

// frame numbers a frame by its references, since hashing C++ names each time would cost more than all the rest.
func (f *snapshotFields) frame(dict pickle.Value) int32 {
	key := [...]pickle.Value{f.doc.Get(dict, f.key.name), f.doc.Get(dict, f.key.filename), f.doc.Get(dict, f.key.line)}
	id, known := f.frameIDs[key]
	if !known {
		line, _ := f.doc.Int(key[2])
		frames := &f.builder.frames.values
		id = int32(len(*frames))
		*frames = append(*frames, Frame{Function: f.doc.Text(key[0]), File: f.doc.Text(key[1]), Line: int(line)})
		f.frameIDs[key] = id
	}
	return id
}

// label returns the Event.Label for the user's metadata, or else for the compiled region.
func (f *snapshotFields) label(dict pickle.Value) int32 {
	for _, key := range [...]pickle.Value{f.key.userMetadata, f.key.compileContext} {
		text := f.doc.Get(dict, key)
		id, known := f.labelIDs[text]
		if !known {
			id = f.builder.labels.id(f.doc.Text(text))
			f.labelIDs[text] = id
		}
		if id != 0 {
			return id
		}
	}
	return 0
}
