// Command pipeline reads an Arrow stream straight into pinned memory, and copies it to a GPU while it reads on.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/apache/arrow-go/v18/arrow/ipc"
	"github.com/apache/arrow-go/v18/arrow/memory"

	"github.com/gpumr/gpumr/contrib/arrowmr"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/device"
	_ "github.com/gpumr/gpumr/mr/driver/all"
	"github.com/gpumr/gpumr/mr/pinned"
	"github.com/gpumr/gpumr/mr/pool"
)

const (
	batches, rows = 64, 16 << 10
	pinnedCap     = 2 << 20 // a quarter of the data: the reader waits for the copies when it gets this far ahead
)

func main() {
	spec := flag.String("device", "gpu,sim", "the device to use")
	flag.Parse()
	dev, err := mr.Open(*spec)
	if err == nil {
		err = errors.Join(run(context.Background(), dev, os.Stdout), dev.Close())
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, dev *mr.Device, out io.Writer) (err error) {
	s, err := dev.NewStream()
	if err != nil {
		return err
	}
	staging, err := pool.New(pinned.New(dev), pool.Options{MaxSize: pinnedCap})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, staging.Close()) }()
	mem, err := arrowmr.New(staging, arrowmr.Options{Stream: s, Context: ctx})
	if err != nil {
		return err
	}
	column, err := mr.Make[byte](device.New(dev), batches*rows*arrow.Int64SizeBytes, s)
	if err != nil {
		return err
	}
	defer column.Free()

	source, sink := io.Pipe()
	defer source.Close()
	go func() { sink.CloseWithError(produce(sink)) }()
	if err := load(column, source, mem, s); err != nil {
		return err
	}

	// A kernel on s would use the column here. Reading it back stands in for that.
	result := make([]int64, batches*rows)
	if err := column.Download(ctx, arrow.GetBytes(result), s); err != nil {
		return err
	}
	sum := int64(0)
	for _, value := range result {
		sum += value
	}
	fmt.Fprintf(out, "%d MiB went through %d MiB of pinned memory; the sum is %d\n",
		column.Size()>>20, staging.Stats().Reserved.Peak>>20, sum)
	return mem.Err()
}

// load queues a copy of each batch to its place in the column.
func load(column *mr.Buffer[byte, device.Ptr], in io.Reader, mem *arrowmr.Allocator[pinned.Ptr], s *mr.Stream) error {
	reader, err := ipc.NewReader(in, ipc.WithAllocator(mem.Uncleared()))
	if err != nil {
		return err
	}
	defer reader.Release()
	// Next releases the last batch with its copy still queued. That is safe, as the allocator frees on s.
	for offset := 0; reader.Next(); {
		values := arrow.GetBytes(reader.RecordBatch().Column(0).(*array.Int64).Int64Values())
		src, srcErr := mem.View(values)
		dst, dstErr := column.Slice(offset, offset+len(values))
		if err := errors.Join(srcErr, dstErr); err != nil {
			return err
		}
		if err := mr.Copy(dst, src, s); err != nil {
			return err
		}
		offset += len(values)
	}
	return reader.Err()
}

// produce stands for a file or a server. It writes the numbers from 0 up, in batches.
func produce(w io.Writer) error {
	schema := arrow.NewSchema([]arrow.Field{{Name: "n", Type: arrow.PrimitiveTypes.Int64}}, nil)
	builder := array.NewRecordBuilder(memory.DefaultAllocator, schema)
	defer builder.Release()
	writer := ipc.NewWriter(w, ipc.WithSchema(schema))
	for batch := range batches {
		for row := range rows {
			builder.Field(0).(*array.Int64Builder).Append(int64(batch*rows + row))
		}
		record := builder.NewRecordBatch()
		err := writer.Write(record)
		record.Release()
		if err != nil {
			return err
		}
	}
	return writer.Close()
}
