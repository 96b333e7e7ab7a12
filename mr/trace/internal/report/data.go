package report

// Data is all that the page shows. Sizes are in bytes, and moments are indices of events.
type Data struct {
	Name  string   `json:"name"`
	About []string `json:"about"` // short facts for under the title
	Notes []string `json:"notes"` // what the reader should know before trusting the figures

	Times       Column `json:"times"`       // of each event, in nanoseconds
	Preexisting int    `json:"preexisting"` // how many events at the start are blocks older than the history
	Peak        int64  `json:"peak"`
	PeakEvent   int    `json:"peakEvent"`
	PeakUnknown bool   `json:"peakUnknown"` // Peak is only what was live at one moment
	Blocks      Blocks `json:"blocks"`

	Failures    Failures      `json:"failures"`
	FailedBytes []FailedBytes `json:"failedBytes"` // of each failure

	Streams []string  `json:"streams"`
	Labels  []string  `json:"labels"`
	Frames  []Frame   `json:"frames"`
	Stacks  [][]int32 `json:"stacks"`
	Holders []Holder  `json:"holders"` // largest first

	Allocators []Allocator `json:"allocators"` // the recorded one, and then those replayed
	ReplayedOn string      `json:"replayedOn"`
	Advice     []string    `json:"advice"`
}

// Blocks has a row for each allocation, oldest first.
type Blocks struct {
	Start  Column `json:"start"`
	End    Column `json:"end"` // the number of events, if the block is never freed
	Size   Column `json:"size"`
	Stream Column `json:"stream"`
	Label  Column `json:"label"`
	Stack  Column `json:"stack"`
	Holder Column `json:"holder"`
}

// Failures has a row for each request that was refused, oldest first.
type Failures struct {
	Event  Column `json:"event"`
	Stream Column `json:"stream"`
	Label  Column `json:"label"`
	Stack  Column `json:"stack"`
}

// FailedBytes has the sizes that go with a failure. They can be too large for a Column.
type FailedBytes struct {
	Size int64 `json:"size"`
	Live int64 `json:"live"` // with the memory that the source does not list
}

// Unknown is the Bytes of a Level that the source does not give.
const Unknown = -1

// A Level is a number of bytes from an event on.
type Level struct {
	Event int   `json:"event"`
	Bytes int64 `json:"bytes"`
}

// A Frame is one call in a stack.
type Frame struct {
	Function string `json:"function"`
	Short    string `json:"short,omitempty"` // the function's name for lists, if that differs
	Place    string `json:"place"`
	Library  bool   `json:"library,omitempty"` // not the program's own code
}

// A Holder is a group of blocks with one origin.
type Holder struct {
	Label  string  `json:"label,omitempty"`
	Frames []int32 `json:"frames,omitempty"` // the call site, and then its callers in the program's own code
	Callee int32   `json:"callee"`           // the frame of an installed package that allocated for the call site, or -1
	Sized  bool    `json:"sized,omitempty"`  // the blocks have no label or stack, only their Size in common
	Size   int64   `json:"size"`
}

// An Allocator is one way in which the blocks were placed, or failed to be.
type Allocator struct {
	Name         string  `json:"name"`
	About        string  `json:"about"`
	Error        string  `json:"error,omitempty"`
	PeakReserved int64   `json:"peakReserved"`
	Unlisted     int64   `json:"unlisted"` // live within what was reserved, but in no block
	MinCapacity  int     `json:"minCapacity"`
	NsPerOp      float64 `json:"nsPerOp"`
	CallsPerOp   float64 `json:"callsPerOp"`
	Reserved     []Level `json:"reserved"`
	Map          *Map    `json:"map,omitempty"`
}

// A Map places the blocks on a line of offsets: the addresses, less the wide ranges that were never used.
type Map struct {
	MadeUp  bool   `json:"madeUp"` // the source's addresses were missing or overlapped
	Height  int64  `json:"height"`
	Bands   []Band `json:"bands"`
	Offsets Column `json:"offsets"` // of each block
	// ReservedRanges, each drawn over the ones before it, show what was reserved when.
	ReservedRanges []ReservedRange `json:"reservedRanges"`
}

// A Band says which address an offset stands for, and so do those after it up to the next Band.
type Band struct {
	Offset int64  `json:"offset"`
	Addr   uint64 `json:"addr,string"`
}

// A ReservedRange marks a range as reserved or not, from the start until an event.
type ReservedRange struct {
	Offset   int64 `json:"offset"`
	Size     int64 `json:"size"`
	Until    int   `json:"until"`
	Reserved bool  `json:"reserved"`
}
