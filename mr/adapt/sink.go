package adapt

import (
	"errors"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// A Sink takes records from an [Observer]. It is called on the goroutine that allocates or frees, with no lock held,
// so it may use the resource, and must be safe for concurrent use. One sink can serve several resources, but not two
// layers of one stack, whose addresses coincide.
type Sink interface {
	// Wants is asked once about each event, before a record is made, so it should be quick.
	Wants(a mr.Action, addr driver.Addr, size int) Detail
	// Record takes a record that Wants asked for. It may keep the stack but not change it.
	// A free is recorded before it starts; if it then fails, a record of [mr.FreeFailed] takes it back.
	Record(r mr.Record)
}

// Detail says how much a [Sink] wants to know of an event.
type Detail uint8

// The levels of detail. A stack costs about a microsecond.
const (
	NoRecord Detail = iota
	PlainRecord
	RecordWithStack
)

// A SinkFunc is a [Sink] that is called with every record, without stacks.
type SinkFunc func(mr.Record)

// Wants implements [Sink].
func (f SinkFunc) Wants(mr.Action, driver.Addr, int) Detail { return plainIf(f != nil) }

// Record implements [Sink].
func (f SinkFunc) Record(r mr.Record) { f(r) }

// OnOutOfMemory returns a sink that calls f with each refusal that waiting cannot cure, so at most once for a call of
// [mr.AllocateContext]. It comes before the caller sees the error, which is the moment to save a snapshot. It cannot
// cause a retry; [Retry] can.
func OnOutOfMemory(f func(*mr.OutOfMemoryError)) Sink { return refusalSink(f) }

type refusalSink func(*mr.OutOfMemoryError)

func (f refusalSink) Wants(a mr.Action, _ driver.Addr, _ int) Detail {
	return plainIf(f != nil && a == mr.AllocateFailed)
}

func (f refusalSink) Record(r mr.Record) {
	if refusal, ok := refusalIn(r.Err, r.Layout); ok && refusal.Wait == nil {
		f(refusal)
	}
}

// refusalIn returns the figures of an out-of-memory error. A user's resource may have given none.
func refusalIn(err error, l mr.Layout) (*mr.OutOfMemoryError, bool) {
	if refusal, ok := errors.AsType[*mr.OutOfMemoryError](err); ok || !errors.Is(err, mr.ErrOutOfMemory) {
		return refusal, ok
	}
	return &mr.OutOfMemoryError{Layer: "upstream", Requested: l.Size, Err: err}, true
}

func plainIf(wanted bool) Detail {
	if wanted {
		return PlainRecord
	}
	return NoRecord
}
