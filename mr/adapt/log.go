package adapt

import (
	"context"
	"log/slog"
	"strconv"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

// Log returns r with its calls logged: it is an [Observer] with a [LogSink].
func Log[P mr.Pointer](r mr.MemoryResource[P], logger *slog.Logger) mr.MemoryResource[P] {
	return Observe(r, LogSink(logger))
}

// LogSink returns a sink that logs blocks and segments at [slog.LevelDebug], annotations at [slog.LevelInfo], and
// failures, with their cause, at [slog.LevelWarn]. A level that is off costs no Go allocation.
// A nil logger means [slog.Default].
func LogSink(logger *slog.Logger) Sink {
	if logger == nil {
		logger = slog.Default()
	}
	return &logSink{logger.Handler()}
}

type logSink struct{ handler slog.Handler }

func logLevel(a mr.Action) slog.Level {
	switch a {
	case mr.AllocateFailed, mr.FreeFailed:
		return slog.LevelWarn
	case mr.Annotated:
		return slog.LevelInfo
	}
	return slog.LevelDebug
}

func (l *logSink) Wants(a mr.Action, _ driver.Addr, _ int) Detail {
	return plainIf(l.handler.Enabled(context.Background(), logLevel(a)))
}

func (l *logSink) Record(r mr.Record) {
	line := slog.NewRecord(r.Time, logLevel(r.Action), r.Action.String(), 0)
	line.AddAttrs(slog.String("kind", r.Kind.String()))
	if r.Device >= 0 {
		line.AddAttrs(slog.Int("device", r.Device))
	}
	if r.Addr != 0 {
		line.AddAttrs(slog.String("ptr", "0x"+strconv.FormatUint(uint64(r.Addr), 16)))
	}
	if r.Action != mr.Annotated {
		line.AddAttrs(slog.Int("size", r.Layout.Size), slog.Uint64("stream", uint64(r.Stream)))
	}
	if r.Layout.Align != 0 {
		line.AddAttrs(slog.Int("align", r.Layout.Align))
	}
	if r.Label != "" {
		line.AddAttrs(slog.String("label", r.Label))
	}
	if r.Err != nil {
		line.AddAttrs(slog.Any("error", r.Err))
	}
	_ = l.handler.Handle(context.Background(), line) // as slog.Logger does: a broken log must not fail the call
}
