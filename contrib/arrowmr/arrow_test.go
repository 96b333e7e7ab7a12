package arrowmr_test

import (
	"bytes"
	"strings"
	"testing"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/apache/arrow-go/v18/arrow/ipc"
	"github.com/apache/arrow-go/v18/arrow/memory"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/contrib/arrowmr"
	"github.com/gpumr/gpumr/internal/testkit/must"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/managed"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/pinned"
)

var schema = arrow.NewSchema([]arrow.Field{
	{Name: "id", Type: arrow.PrimitiveTypes.Int64, Nullable: true},
	{Name: "odd", Type: arrow.FixedWidthTypes.Boolean},
	{Name: "name", Type: arrow.BinaryTypes.String},
	{Name: "samples", Type: arrow.ListOf(arrow.PrimitiveTypes.Float32)},
}, nil)

// build appends row by row, so that every buffer is reallocated many times.
func build(mem memory.Allocator) arrow.RecordBatch {
	b := array.NewRecordBuilder(mem, schema)
	defer b.Release()
	for row := range 3000 {
		if row%7 == 0 {
			b.Field(0).AppendNull()
		} else {
			b.Field(0).(*array.Int64Builder).Append(int64(row))
		}
		b.Field(1).(*array.BooleanBuilder).Append(row%2 == 1)
		b.Field(2).(*array.StringBuilder).Append(strings.Repeat("x", row%11))
		list := b.Field(3).(*array.ListBuilder)
		list.Append(true)
		for i := range row % 4 {
			list.ValueBuilder().(*array.Float32Builder).Append(float32(i))
		}
	}
	return b.NewRecordBatch()
}

// dirtyAllocator returns an allocator whose pool is full of old bytes.
func dirtyAllocator[P mr.HostPointer](t *testing.T, base func(*mr.Device) mr.MemoryResource[P]) *arrowmr.Allocator[P] {
	dev, _ := mrtest.Device(t)
	a := newAllocator(t, newPool(t, base(dev), capacity), arrowmr.Options{})
	a.Free(fill(a.Allocate(capacity), 0xFF))
	return a
}

// expectRecord checks that a record is what Arrow builds by itself, and lies in the allocator's memory.
func expectRecord[P mr.HostPointer](t *testing.T, a *arrowmr.Allocator[P], got arrow.RecordBatch) {
	t.Helper()
	want := build(memory.DefaultAllocator)
	defer want.Release()
	for i, column := range got.Columns() {
		assert.True(t, array.Equal(want.Column(i), column), got.ColumnName(i))
		assert.True(t, a.Owns(column.Data().Buffers()[1].Bytes()), got.ColumnName(i))
	}
	assert.Equal(t, want.NumCols(), got.NumCols())
}

func testBuilders[P mr.HostPointer](t *testing.T, a *arrowmr.Allocator[P]) {
	record := build(checked(t, a))
	defer record.Release()
	expectRecord(t, a, record)
}

func TestBuildersWriteStraightIntoTheResource(t *testing.T) {
	testBuilders(t, dirtyAllocator(t, pinned.New))
	testBuilders(t, dirtyAllocator(t, managed.New))
}

func encode(t *testing.T, mem memory.Allocator, options ...ipc.Option) *bytes.Buffer {
	record := build(mem)
	defer record.Release()
	var stream bytes.Buffer
	w := ipc.NewWriter(&stream, append(options, ipc.WithSchema(schema), ipc.WithAllocator(mem))...)
	require.NoError(t, w.Write(record))
	require.NoError(t, w.Write(record))
	require.NoError(t, w.Close())
	return &stream
}

func TestTheIPCReaderReadsStraightIntoTheResource(t *testing.T) {
	a := dirtyAllocator(t, pinned.New)
	for _, mem := range []memory.Allocator{a, a.Uncleared()} {
		for _, options := range [][]ipc.Option{nil, {ipc.WithLZ4()}} {
			r := must.Get(ipc.NewReader(encode(t, checked(t, a), options...), ipc.WithAllocator(checked(t, mem))))
			records := 0
			for ; r.Next(); records++ {
				expectRecord(t, a, r.RecordBatch())
			}
			assert.NoError(t, r.Err())
			assert.Equal(t, 2, records)
			r.Release()
		}
	}
}

func TestTheIPCReaderReturnsARefusalAsAnError(t *testing.T) {
	a := newAllocator(t, adapt.Limit(pinnedPool(t), 4096), arrowmr.Options{})
	r := must.Get(ipc.NewReader(encode(t, memory.DefaultAllocator), ipc.WithAllocator(a)))
	defer r.Release()
	assert.False(t, r.Next())
	assert.ErrorContains(t, r.Err(), "out of memory: limit refused") // Arrow keeps only the text
}
