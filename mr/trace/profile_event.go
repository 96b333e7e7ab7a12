package trace

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
)

// This file decodes one event of a profile. The fields that a memory event has are first kept as text, because the
// name that says whether they matter may come last, and other events use the same keys for values of any shape.

// profileEventJSON has the fields of a [memory] or [OutOfMemory] event as written. A missing one is empty.
type profileEventJSON struct {
	name, time jsontext.Value
	otherArgs  jsontext.Value // the args, if they are not an object

	deviceType, device, addr, bytes, allocated, reserved jsontext.Value
}

// A profileEvent is one on a GPU, kept until all can be sorted.
type profileEvent struct {
	time                time.Duration
	addr                uint64
	bytes               int64 // negative for a free
	allocated, reserved int64 // -1 if missing
	row                 int32
	device              uint16
	failed, hasAddr     bool
}

// read takes the decoder's next value, and reuses the buffers of the event before.
func (raw *profileEventJSON) read(decoder *jsontext.Decoder) error {
	for _, field := range [...]*jsontext.Value{
		&raw.name, &raw.time, &raw.otherArgs,
		&raw.deviceType, &raw.device, &raw.addr, &raw.bytes, &raw.allocated, &raw.reserved,
	} {
		*field = (*field)[:0]
	}
	if decoder.PeekKind() != '{' {
		_, err := decoder.ReadValue()
		return err
	}
	return raw.readObject(decoder, false)
}

// readObject reads the event's own object or that of its args. The decoder must be at the opening brace.
func (raw *profileEventJSON) readObject(decoder *jsontext.Decoder, inArgs bool) error {
	if _, err := decoder.ReadToken(); err != nil {
		return err
	}
	for {
		key, err := decoder.ReadToken()
		if err != nil || key.Kind() == '}' {
			return err
		}
		field := raw.field(key.String(), inArgs)
		if field == &raw.otherArgs && decoder.PeekKind() == '{' {
			if err := raw.readObject(decoder, true); err != nil {
				return err
			}
			continue
		}
		value, err := decoder.ReadValue()
		if err != nil {
			return err
		}
		if field != nil && string(value) != "null" {
			*field = append((*field)[:0], value...)
		}
	}
}

// field returns where a key's value is kept, or nil if it is not. Keys match in any case.
func (raw *profileEventJSON) field(key string, inArgs bool) *jsontext.Value {
	is := func(name string) bool { return len(key) == len(name) && (key == name || strings.EqualFold(key, name)) }
	switch {
	case !inArgs && is("name"):
		return &raw.name
	case !inArgs && is("ts"):
		return &raw.time
	case !inArgs && is("args"):
		return &raw.otherArgs
	case !inArgs:
		return nil
	case is("Device Type"):
		return &raw.deviceType
	case is("Device Id"):
		return &raw.device
	case is("Addr"):
		return &raw.addr
	case is("Bytes"):
		return &raw.bytes
	case is("Total Allocated"):
		return &raw.allocated
	case is("Total Reserved"):
		return &raw.reserved
	}
	return nil
}

// kind reports whether the event is about memory, and if so whether it is a request that failed.
func (raw *profileEventJSON) kind() (memory, failed bool) {
	var buffer [len("[OutOfMemory]")]byte
	if len(raw.name) > len(`\u0000`)*len(buffer)+len(`""`) { // kernels have long names, which are slow to unquote
		return false, false
	}
	name, _ := jsontext.AppendUnquote(buffer[:0], raw.name) // what is no string is no such name
	failed = string(name) == "[OutOfMemory]"
	return failed || string(name) == "[memory]", failed
}

// decode converts a memory event. Of one on the CPU, only the types of the integer fields are checked.
func (raw *profileEventJSON) decode() (e profileEvent, onGPU bool, err error) {
	if len(raw.otherArgs) > 0 {
		return e, false, unexpectedType("args", raw.otherArgs)
	}
	integer := func(key string, value jsontext.Value, missing int64) int64 {
		if len(value) == 0 {
			return missing
		}
		n, invalid := strconv.ParseInt(string(value), 10, 64)
		if invalid != nil && err == nil {
			err = unexpectedType(key, value)
		}
		return n
	}
	const cpu = 0
	deviceType, device := integer("Device Type", raw.deviceType, cpu), integer("Device Id", raw.device, 0)
	e.bytes = integer("Bytes", raw.bytes, math.MinInt64)
	e.allocated, e.reserved = integer("Total Allocated", raw.allocated, -1), integer("Total Reserved", raw.reserved, -1)
	switch {
	case err != nil || deviceType == cpu:
		return e, false, err
	case e.bytes == math.MinInt64 || device > maxDevice:
		return e, true, errors.New("a memory event has no usable Bytes or Device Id")
	}
	e.device = uint16(max(device, 0)) // -1 where a machine has only one
	micros, addr := bytes.Trim(raw.time, `"`), bytes.Trim(raw.addr, `"`)
	if e.time, err = parseMicros(string(micros)); err != nil {
		return e, true, fmt.Errorf("a memory event's ts is %.40q; want microseconds", micros)
	}
	if e.hasAddr = len(addr) > 0; e.hasAddr {
		if signed, err := strconv.ParseInt(string(addr), 10, 64); err == nil {
			e.addr = uint64(signed)
		} else if e.addr, err = strconv.ParseUint(string(addr), 10, 64); err != nil {
			return e, true, fmt.Errorf("a memory event's Addr is %.40q; want a whole number", addr)
		}
	}
	return e, true, nil
}

func unexpectedType(key string, value jsontext.Value) error {
	var description string
	switch value.Kind() {
	case '{':
		description = "object"
	case '[':
		description = "array"
	case '"':
		description = "string"
	case '0':
		description = "number " + string(value)
	default:
		description = "bool"
	}
	return fmt.Errorf("a memory event's %s is a JSON %.40s, unlike in PyTorch's own files", key, description)
}

// parseMicros is exact for plain decimals. A float64 would merge close events once times count from 1970.
func parseMicros(number string) (time.Duration, error) {
	if strings.Contains(number, "e") || strings.Contains(number, "E") {
		micros, _ := strconv.ParseFloat(number, 64) // out of range gives an infinity, which is refused below
		number = strconv.FormatFloat(micros, 'f', 3, 64)
	}
	return time.ParseDuration(number + "us")
}
