// Package pickle reads and writes Python pickles of plain data. It knows no opcode that imports or calls anything.
//
// A decoded value is a 32-bit reference into its Doc's tables. So what a pickle shares stays shared, cycles are
// harmless, and a list of a million references takes four megabytes. Nothing here recurses.
package pickle

import "github.com/gpumr/gpumr/mr/trace/internal/chunked"

// Magic is the first byte of a pickle of protocol 2 or later.
const Magic = opProto

// The opcodes, named as in Python's pickletools.
const (
	opProto           = 0x80
	opFrame           = 0x95
	opStop            = '.'
	opMark            = '('
	opNone            = 'N'
	opNewTrue         = 0x88
	opNewFalse        = 0x89
	opBinInt1         = 'K'
	opBinInt2         = 'M'
	opBinInt          = 'J'
	opLong1           = 0x8a
	opBinFloat        = 'G'
	opShortBinUnicode = 0x8c
	opBinUnicode      = 'X'
	opEmptyDict       = '}'
	opEmptyList       = ']'
	opEmptyTuple      = ')'
	opDict            = 'd'
	opList            = 'l'
	opTuple           = 't'
	opTuple1          = 0x85
	opTuple2          = 0x86
	opTuple3          = 0x87
	opAppend          = 'a'
	opAppends         = 'e'
	opSetItem         = 's'
	opSetItems        = 'u'
	opMemoize         = 0x94
	opBinPut          = 'q'
	opLongBinPut      = 'r'
	opBinGet          = 'h'
	opLongBinGet      = 'j'
)

// A Value refers to something in a Doc: a tag above an index. Equal strings have equal Values.
type Value uint32

// The values that need no table.
const (
	None Value = iota
	False
	True
	opaque // a float or an integer beyond 64 bits: accepted, but no caller needs its value
	unset  // a hole in the memo; never in a Doc
)

const (
	indexBits = 29
	indexMask = 1<<indexBits - 1
)

const (
	tagSmallInt Value = (iota + 1) << indexBits // the index is the number
	tagWideInt
	tagString
	tagList
	tagTuple
	tagDict
)

func (v Value) tag() Value { return v &^ indexMask }

// IsDict reports whether v is a dict.
func (v Value) IsDict() bool { return v.tag() == tagDict }

// IsList reports whether v is a list or a tuple.
func (v Value) IsList() bool { return v.tag() == tagList || v.tag() == tagTuple }

// Index numbers a dict, list or tuple below [Doc.Containers], so that a caller can convert each one once.
func (v Value) Index() int { return int(v & indexMask) }

// A Doc is a decoded pickle.
type Doc struct {
	Root Value

	containers chunked.List[[]Value]
	wideInts   chunked.List[int64]
	strings    chunked.List[string]
	stringIDs  map[string]Value
	items      int
}

// Containers returns the number of dicts, lists and tuples.
func (d *Doc) Containers() int { return d.containers.Len() }

// Size returns the summed lengths of all containers: the work of a walk that visits each once.
func (d *Doc) Size() int { return d.items }

// Items returns a list's or tuple's items, or a dict's keys and values in turn. Other values have none.
func (d *Doc) Items(v Value) []Value {
	if v < tagList {
		return nil
	}
	return *d.containers.At(v.Index())
}

// Int returns v if it is an integer. Those from 2^63 to 2^64 wrap around.
func (d *Doc) Int(v Value) (n int64, ok bool) {
	switch v.tag() {
	case tagSmallInt:
		return int64(v.Index()), true
	case tagWideInt:
		return *d.wideInts.At(v.Index()), true
	}
	return 0, false
}

// Text returns v if it is a string, and "" otherwise.
func (d *Doc) Text(v Value) string {
	if v.tag() != tagString {
		return ""
	}
	return *d.strings.At(v.Index())
}

// Key returns the Value of a string. If the pickle lacks it, that equals no value in the pickle.
func (d *Doc) Key(s string) Value {
	if v, ok := d.stringIDs[s]; ok {
		return v
	}
	return d.addString(s)
}

func (d *Doc) addString(s string) Value {
	v := tagString | Value(d.strings.Append(s))
	d.stringIDs[s] = v
	return v
}

// Get returns a dict's value for a key, or None. It takes time in proportion to the dict's length.
func (d *Doc) Get(dict, key Value) Value {
	if dict.IsDict() {
		items := d.Items(dict)
		for i := len(items) - 2; i >= 0; i -= 2 { // the last one set wins
			if items[i] == key {
				return items[i+1]
			}
		}
	}
	return None
}
