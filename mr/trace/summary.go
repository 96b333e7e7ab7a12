package trace

import "time"

// Summary has the figures of a trace. Sizes are in bytes, as the source gives them, with no rounding added.
// Pre-existing blocks count unless a field says otherwise.
type Summary struct {
	Allocations   int           `json:"allocations"`
	Frees         int           `json:"frees"`
	Failures      int           `json:"failures"`
	Streams       int           `json:"streams"` // among allocations and frees; host order counts as one
	DistinctSizes int           `json:"distinct_sizes"`
	Duration      time.Duration `json:"duration_ns"`

	PeakLive    int64 `json:"peak_live"`
	PeakEvent   int   `json:"peak_event"` // index of the event that first reaches PeakLive
	FinalLive   int64 `json:"final_live"`
	FinalBlocks int   `json:"final_blocks"`
	// PeakUnknown says that the source is a snapshot with blocks but no history, or with only the one entry that
	// PyTorch keeps when it records no history. PeakLive and PeakReserved are then the figures of one moment.
	PeakUnknown bool `json:"peak_unknown,omitempty"`

	PreexistingLive   int64 `json:"preexisting_live"`
	PreexistingBlocks int   `json:"preexisting_blocks"`
	PreexistingFrees  int   `json:"preexisting_frees"`

	// These leave the pre-existing blocks out.
	HistoryPeakLive      int64 `json:"history_peak_live"`
	HistoryDistinctSizes int   `json:"history_distinct_sizes"`

	// What the recorded allocator held from the driver; zero if the source does not say.
	InitialReserved int64 `json:"recorded_initial_reserved,omitempty"`
	PeakReserved    int64 `json:"recorded_peak_reserved,omitempty"`
	FinalReserved   int64 `json:"recorded_final_reserved,omitempty"`
}

// Summary computes the trace's figures in one pass.
func (t *Trace) Summary() Summary {
	var s Summary
	if t == nil {
		return s
	}
	var historyLive int64
	inHistory := map[int64]bool{} // by size
	streams := map[int32]bool{}
	var lastStream int32
	for i := range t.Events {
		e := &t.Events[i]
		s.Duration = e.Time
		change := e.Size
		switch e.Action {
		case Allocate:
			s.Allocations++
			inHistory[e.Size] = !e.Preexisting // pre-existing blocks come first, so they never undo a true
			if e.Preexisting {
				s.PreexistingBlocks++
				s.PreexistingLive += e.Size
			}
		case Free:
			s.Frees++
			change = -change
			if e.Preexisting {
				s.PreexistingFrees++
			}
		default:
			s.Failures++
			continue
		}
		if e.Stream != lastStream || len(streams) == 0 {
			streams[e.Stream], lastStream = true, e.Stream
		}
		if s.FinalLive += change; s.FinalLive > s.PeakLive {
			s.PeakLive, s.PeakEvent = s.FinalLive, i
		}
		if !e.Preexisting {
			historyLive += change
			s.HistoryPeakLive = max(s.HistoryPeakLive, historyLive)
		}
	}
	s.Streams, s.DistinctSizes, s.FinalBlocks = len(streams), len(inHistory), s.Allocations-s.Frees
	switch entries := len(t.Events) - s.PreexistingBlocks + len(t.segmentChanges); entries {
	case 0:
		s.PeakUnknown = len(t.Events)+len(t.segments) > 0
	case 1: // a failure is worth knowing alone, since the program was at its peak then
		s.PeakUnknown = t.Format == PyTorchSnapshot && s.PreexistingBlocks > 0 && s.Failures == 0
	}
	for _, seen := range inHistory {
		if seen {
			s.HistoryDistinctSizes++
		}
	}
	for i, level := range t.Reserved {
		if i == 0 && level.Event == 0 {
			s.InitialReserved = level.Bytes
		}
		s.PeakReserved, s.FinalReserved = max(s.PeakReserved, level.Bytes), level.Bytes
	}
	// Levels that miss a part of the history or of the live memory do not give the peak.
	if len(t.Reserved) > 0 && t.Reserved[0].Event > s.PreexistingBlocks || s.PeakReserved < s.PeakLive {
		s.PeakReserved = 0
	}
	return s
}
