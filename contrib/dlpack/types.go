//go:build cgo

package dlpack

import (
	"fmt"
	"math"
	"reflect"

	"github.com/gpumr/gpumr/mr"
)

// A Type is DLPack's description of an element: Lanes numbers, each of some bits.
type Type struct {
	Code  Code
	Bits  uint8
	Lanes uint16
}

// A Code says what kind of number an element holds. Those without a name here, such as the 8-bit floats, can be used by
// their numbers in dlpack.h.
type Code uint8

// The common codes.
const (
	Int     Code = 0
	Uint    Code = 1
	Float   Code = 2
	Bfloat  Code = 4
	Complex Code = 5
	Bool    Code = 6
)

// String returns a name such as "float32" or "uint8x4".
func (t Type) String() string {
	names := map[Code]string{
		Int: "int", Uint: "uint", Float: "float", Bfloat: "bfloat", Complex: "complex", Bool: "bool",
	}
	name := fmt.Sprintf("%s%d", names[t.Code], t.Bits)
	if names[t.Code] == "" {
		name = fmt.Sprintf("code%d_%d", t.Code, t.Bits)
	}
	if t.Lanes != 1 {
		name += fmt.Sprintf("x%d", t.Lanes)
	}
	return name
}

func (t Type) bits() int { return int(t.Bits) * int(t.Lanes) }

// alignment is that of one lane, or of one part of a complex number. The type has whole bytes.
func (t Type) alignment() int {
	size := int(t.Bits) / 8
	if t.Code == Complex {
		size /= 2
	}
	return max(1, size&-size)
}

// typeOf returns the type of Go's numbers and booleans and of arrays of them, and the zero Type for anything else.
func typeOf(t reflect.Type) Type {
	var code Code
	switch kind := t.Kind(); {
	case kind == reflect.Array && t.Elem().Kind() != reflect.Array && t.Len() <= math.MaxUint16:
		if lane := typeOf(t.Elem()); lane != (Type{}) {
			return Type{lane.Code, lane.Bits, uint16(t.Len())}
		}
		return Type{}
	case kind == reflect.Bool:
		code = Bool
	case kind >= reflect.Int && kind <= reflect.Int64:
		code = Int
	case kind >= reflect.Uint && kind <= reflect.Uintptr:
		code = Uint
	case kind == reflect.Float32 || kind == reflect.Float64:
		code = Float
	case kind == reflect.Complex64 || kind == reflect.Complex128:
		code = Complex
	default:
		return Type{}
	}
	return Type{code, uint8(8 * t.Size()), 1}
}

// inGo reports whether Go has a type for such elements.
func (t Type) inGo() bool {
	switch t.Code {
	case Int, Uint:
		return t.Bits == 8 || t.Bits == 16 || t.Bits == 32 || t.Bits == 64
	case Float:
		return t.Bits == 32 || t.Bits == 64
	case Complex:
		return t.Bits == 64 || t.Bits == 128
	}
	return t.Code == Bool && t.Bits == 8
}

// checkStorage returns an error unless a view of Go's type can hold the elements without their being misread. Bytes can
// hold any. A type that Go lacks, such as float16, goes in unsigned integers or in a struct of its size.
func (t Type) checkStorage(storage reflect.Type) error {
	if t.bits() == 0 || t.bits()%8 != 0 {
		return fmt.Errorf("%w: an element of %v is no whole number of bytes", mr.ErrUnsupported, t)
	}
	natural := typeOf(storage)
	opaque := natural == Type{} || natural.Code == Uint && !t.inGo()
	if natural == t || storage.Kind() == reflect.Uint8 || opaque && t.bits() == 8*int(storage.Size()) {
		return nil
	}
	return fmt.Errorf("%w: elements of %v cannot be viewed as %v", mr.ErrInvalidLayout, t, storage)
}
