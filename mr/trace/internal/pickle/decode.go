package pickle

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/gpumr/gpumr/mr/trace/internal/unpack"
)

const (
	maxString  = 16 << 20
	maxMarks   = 1000 // Python's own recursion limit
	maxMemoGap = 256  // writers number the memo in order, from 0 or 1

	// The tables may take freeMemory plus maxExpansion times the input so far. Snapshots need 1 to 4 times.
	freeMemory   = 16 << 20
	maxExpansion = 8
	maxMemory    = 6 << 30

	// The stack and the memo may hold this many values. A snapshot's dicts have at most a few dozen items each.
	freeLooseValues         = 1 << 20
	looseValuesPerContainer = 64

	// What each thing is charged, in bytes. They keep every table's length within indexBits.
	valueCost     = 4
	wideIntCost   = 16
	containerCost = 24
	stringCost    = 64

	longestOp    = 1 + 1 + 255 // LONG1 and SHORT_BINUNICODE
	slabLen      = 2048
	textLen      = 8 << 10
	usualStrings = 400
)

var errCutOff = errors.New("the pickle is cut off")

// argLen is the length of each opcode's fixed argument.
var argLen = [256]uint8{
	opProto: 1, opFrame: 8, opBinInt1: 1, opBinInt2: 2, opBinInt: 4, opLong1: 1, opBinFloat: 8,
	opShortBinUnicode: 1, opBinUnicode: 4, opBinPut: 1, opLongBinPut: 4, opBinGet: 1, opLongBinGet: 4,
}

type decoder struct {
	doc    *Doc
	r      *bufio.Reader
	window []byte // r's buffer, of which pos bytes are used up
	pos    int
	offset int64 // of the window in the input
	atEOF  bool

	progress func(newContainers int)
	reported int // the containers that progress has been told of

	stack  []Value
	marks  []int
	memo   []Value
	slab   []Value         // small containers are carved from it
	text   strings.Builder // and strings from this
	memory int64
}

// Decode reads one pickle of protocol 2 to 5. Its memory is bounded by a multiple of the bytes read.
// A [bufio.Reader] of the default size or more is left just after the pickle.
//
// Before each read from r, progress is told how many more dicts, lists and tuples there are. It may be nil.
func Decode(r io.Reader, progress func(newContainers int)) (*Doc, error) {
	d := decoder{
		doc: &Doc{stringIDs: make(map[string]Value, usualStrings)}, r: bufio.NewReader(r), progress: progress,
		stack: make([]Value, 0, slabLen), memo: make([]Value, 0, slabLen),
	}
	if err := d.run(); err != nil {
		return nil, fmt.Errorf("byte %d: %w", d.offset+int64(d.pos), err)
	}
	return d.doc, nil
}

// slide moves the window past what is used up. It is also where the memory limits are checked.
func (d *decoder) slide() (err error) {
	_, _ = d.r.Discard(d.pos) // they are buffered
	d.offset, d.pos = d.offset+int64(d.pos), 0
	if d.progress != nil {
		d.progress(d.doc.Containers() - d.reported)
		d.reported = d.doc.Containers()
	}
	if d.window, err = d.r.Peek(d.r.Size()); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		d.atEOF = true
	} else if err != nil {
		return err
	}
	switch memory := d.memory + int64(len(d.stack)+len(d.memo)+d.doc.items)*valueCost; {
	case memory > maxMemory:
		return fmt.Errorf("%w: the pickle needs more than %d GiB of memory", unpack.ErrTooLarge, maxMemory>>30)
	case memory > freeMemory+maxExpansion*d.offset:
		return fmt.Errorf("%w: the pickle expands more than %d times in memory", unpack.ErrTooLarge, maxExpansion)
	case len(d.stack)+len(d.memo) > freeLooseValues+looseValuesPerContainer*d.doc.Containers():
		return fmt.Errorf("%w: the pickle piles up values outside any dict or list", unpack.ErrTooLarge)
	}
	return nil
}

func (d *decoder) run() error {
	for {
		if len(d.window)-d.pos < longestOp && !d.atEOF {
			if err := d.slide(); err != nil {
				return err
			}
		}
		d.runCommon()
		if len(d.window)-d.pos < longestOp && !d.atEOF {
			continue
		}
		rest := d.window[d.pos:]
		if len(rest) == 0 || len(rest) <= int(argLen[rest[0]]) {
			return errCutOff
		}
		op, arg := rest[0], rest[1:]
		d.pos += 1 + int(argLen[op])

		var err error
		switch op {
		case opBinGet:
			err = d.get(int(arg[0]))
		case opLongBinGet:
			err = d.get(int(binary.LittleEndian.Uint32(arg)))
		case opMemoize:
			err = d.put(len(d.memo))
		case opBinPut:
			err = d.put(int(arg[0]))
		case opLongBinPut:
			err = d.put(int(binary.LittleEndian.Uint32(arg)))

		case opNone:
			d.push(None)
		case opNewFalse:
			d.push(False)
		case opNewTrue:
			d.push(True)
		case opBinFloat:
			d.push(opaque)
		case opBinInt1:
			d.pushInt(int64(arg[0]))
		case opBinInt2:
			d.pushInt(int64(binary.LittleEndian.Uint16(arg)))
		case opBinInt:
			d.pushInt(int64(int32(binary.LittleEndian.Uint32(arg))))
		case opLong1:
			err = d.pushLong(int(arg[0]))
		case opShortBinUnicode:
			err = d.pushString(int(arg[0]))
		case opBinUnicode:
			err = d.pushString(int(binary.LittleEndian.Uint32(arg)))

		case opMark:
			if d.marks = append(d.marks, len(d.stack)); len(d.marks) > maxMarks {
				err = fmt.Errorf("%w: the pickle nests deeper than %d", unpack.ErrTooLarge, maxMarks)
			}
		case opEmptyDict:
			d.push(d.container(tagDict))
		case opEmptyList:
			d.push(d.container(tagList))
		case opEmptyTuple:
			d.push(d.container(tagTuple))
		case opTuple1, opTuple2, opTuple3:
			err = d.collect(tagTuple, len(d.stack)-1-int(op-opTuple1))
		case opTuple:
			err = d.collect(tagTuple, d.popMark())
		case opList:
			err = d.collect(tagList, d.popMark())
		case opDict:
			err = d.collect(tagDict, d.popMark())
		case opAppend:
			err = d.extend(tagList, len(d.stack)-1)
		case opAppends:
			err = d.extend(tagList, d.popMark())
		case opSetItem:
			err = d.extend(tagDict, len(d.stack)-2)
		case opSetItems:
			err = d.extend(tagDict, d.popMark())

		case opFrame: // only a hint for buffering
		case opProto:
			if arg[0] < 2 || arg[0] > 5 {
				err = fmt.Errorf("pickle protocol %d is not supported, only 2 to 5", arg[0])
			}
		case opStop:
			if len(d.stack) != 1 || len(d.marks) != 0 {
				return errDamaged
			}
			d.doc.Root = d.stack[0]
			_, _ = d.r.Discard(d.pos) // they are buffered
			return nil
		default:
			d.pos--
			err = fmt.Errorf("pickle opcode %#02x is refused: only plain data is read, and code is never run", op)
		}
		if err != nil {
			return err
		}
	}
}

// runCommon is run's fast path, with its state in registers. Nine opcodes in ten fetch from the memo.
// It leaves everything unusual to run.
func (d *decoder) runCommon() {
	window, pos, memo := d.window, d.pos, d.memo
	stack, n := d.stack[:cap(d.stack)], len(d.stack)
	for ; pos+5 <= len(window) && n < len(stack); n++ {
		var i, length int
		if op := window[pos : pos+5]; op[0] == opBinGet {
			i, length = int(op[1]), 2
		} else if op[0] == opLongBinGet {
			i, length = int(binary.LittleEndian.Uint32(op[1:])), 5
		} else {
			break
		}
		if i >= len(memo) || memo[i] == unset {
			break
		}
		stack[n] = memo[i]
		pos += length
	}
	d.pos, d.stack = pos, d.stack[:n]
}

var errDamaged = errors.New("the pickle is damaged: an opcode does not fit what came before it")

func (d *decoder) push(v Value) { d.stack = append(d.stack, v) }

func (d *decoder) get(i int) error {
	if i >= len(d.memo) || d.memo[i] == unset {
		return errDamaged
	}
	d.push(d.memo[i])
	return nil
}

func (d *decoder) put(i int) error {
	if len(d.stack) == 0 || i > len(d.memo)+maxMemoGap {
		return errDamaged
	}
	for len(d.memo) <= i {
		d.memo = append(d.memo, unset)
	}
	d.memo[i] = d.stack[len(d.stack)-1]
	return nil
}

func (d *decoder) pushInt(n int64) {
	if uint64(n) <= indexMask {
		d.push(tagSmallInt | Value(n))
		return
	}
	d.memory += wideIntCost
	d.push(tagWideInt | Value(d.doc.wideInts.Append(n)))
}

func (d *decoder) pushLong(length int) error {
	digits, err := d.take(length)
	if err != nil {
		return err
	}
	if length > 9 || length == 9 && digits[8] != 0 {
		d.push(opaque)
		return nil
	}
	var n int64
	if length > 0 && digits[length-1] >= 0x80 {
		n = -1
	}
	for _, digit := range slices.Backward(digits) {
		n = n<<8 | int64(digit)
	}
	d.pushInt(n)
	return nil
}

func (d *decoder) pushString(length int) error {
	if length > maxString {
		return fmt.Errorf("%w: the pickle declares a string of %d bytes, above %d",
			unpack.ErrTooLarge, length, maxString)
	}
	text, err := d.take(length)
	if err != nil {
		return err
	}
	v, known := d.doc.stringIDs[string(text)]
	if !known {
		d.memory += stringCost + int64(length)
		if d.text.Cap()-d.text.Len() < length {
			d.text.Reset()
			d.text.Grow(max(length, textLen))
		}
		d.text.Write(text)
		v = d.doc.addString(d.text.String()[d.text.Len()-length:])
	}
	d.push(v)
	return nil
}

// take returns the next n bytes, which are valid until the window slides. It allocates only for bytes that arrive.
func (d *decoder) take(n int) ([]byte, error) {
	var long []byte
	for len(long)+len(d.window)-d.pos < n {
		if d.atEOF {
			return nil, errCutOff
		}
		long, d.pos = append(long, d.window[d.pos:]...), len(d.window)
		if err := d.slide(); err != nil {
			return nil, err
		}
	}
	last := d.window[d.pos:][:n-len(long)]
	d.pos += len(last)
	if long == nil {
		return last, nil
	}
	return append(long, last...), nil
}

func (d *decoder) container(tag Value) Value {
	d.memory += containerCost
	return tag | Value(d.doc.containers.Append(nil))
}

// popMark returns the stack's length at the last mark, or -1.
func (d *decoder) popMark() int {
	if len(d.marks) == 0 {
		return -1
	}
	from := d.marks[len(d.marks)-1]
	d.marks = d.marks[:len(d.marks)-1]
	return from
}

// collect replaces stack[from:] with a new container that holds it.
func (d *decoder) collect(tag Value, from int) error {
	v := d.container(tag)
	err := d.move(from, v)
	d.push(v)
	return err
}

// extend moves stack[from:] into the container below it.
func (d *decoder) extend(tag Value, from int) error {
	if from < 1 || from > len(d.stack) || d.stack[from-1].tag() != tag {
		return errDamaged
	}
	return d.move(from, d.stack[from-1])
}

func (d *decoder) move(from int, to Value) error {
	n := len(d.stack) - from
	if from < 0 || n < 0 || to.IsDict() && n%2 != 0 {
		return errDamaged
	}
	items := d.doc.containers.At(to.Index())
	if len(*items) == 0 && n <= slabLen/8 {
		if len(d.slab) < n {
			d.slab = make([]Value, slabLen)
		}
		*items, d.slab = d.slab[:0:n], d.slab[n:]
	}
	*items = append(*items, d.stack[from:]...)
	d.stack = d.stack[:from]
	d.doc.items += n
	return nil
}
