package driver

// This file holds the optional interfaces. Where a back end has one that a particular device lacks, its methods
// return [ErrUnsupported].

// A Prober is a [Driver] that answers questions without creating a context.
type Prober interface {
	// Active reports whether anyone in the process has the device's primary context open.
	Active(ordinal int) (bool, error)
	// Pinned reports whether addr lies in pinned memory, whoever allocated it.
	Pinned(addr Addr) bool
}

// An Adopter is a [Driver] that can work in another library's context.
type Adopter interface {
	// Current returns the calling thread's context, or [ErrNoDevice] if it has none.
	Current() (Context, error)
	// Adopt opens the device of c, working in c. Closing it leaves c alone.
	Adopt(c Context) (Device, error)
}

// A StreamChecker is a [Device] that can vet another library's stream before it is used.
type StreamChecker interface {
	// CheckStream refuses a stream of another context with [ErrWrongDevice], and one that means something else on
	// each thread with [ErrUnsupported].
	CheckStream(s Stream) error
}

// A Notifier is a [Device] whose events need no polling.
type Notifier interface {
	// Notify returns a channel that is closed once e's present record is done or can no longer complete.
	Notify(e Event) <-chan struct{}
}

// A WordFiller is a [Device] that fills with 32-bit values.
type WordFiller interface {
	// FillWords queues count writes of value from dst, a multiple of 4.
	FillWords(dst Addr, value uint32, count int, s Stream) error
}

// Rows is the shape of a pitched copy, in bytes: Height rows of Width. A pitch is the distance from the start of one
// row to the start of the next, and is at least Width. The last row has no padding.
type Rows struct{ Width, Height, DstPitch, SrcPitch int }

// A PitchedCopier is a [Device] that copies many rows in one call. Each method is like the one without Pitched in its
// name. None touches the padding, so the two sides may interleave. After an error, some of the rows may be copied.
type PitchedCopier interface {
	// CopyPitched queues a copy between rows that do not overlap.
	CopyPitched(dst, src Addr, shape Rows, s Stream) error
	// ReadPitched copies into Go memory, which may go on after the last row.
	ReadPitched(dst []byte, src Addr, shape Rows) error
	// WritePitched copies from Go memory, which may go on after the last row.
	WritePitched(dst Addr, src []byte, shape Rows) error
}

// A PitchedPeerCopier is a [PeerLinker] that copies many rows between two devices in one call.
type PitchedPeerCopier interface {
	// CopyPeerPitched is [PeerLinker.CopyPeer] for rows.
	CopyPeerPitched(dst Addr, dstDevice Device, src Addr, srcDevice Device, shape Rows, s Stream) error
}

// Advice is a hint on how managed memory will be used.
type Advice uint8

// The kinds of advice, each followed by the one that withdraws it.
const (
	ReadMostly Advice = iota + 1
	UnsetReadMostly
	PreferredLocation
	UnsetPreferredLocation
	AccessedBy
	UnsetAccessedBy
)

// CPU stands for the host where an [Advisor] takes an ordinal.
const CPU = -1

// An Advisor is a [Device] that steers managed memory.
type Advisor interface {
	// Advise gives advice about a range, for a device or the [CPU].
	Advise(addr Addr, size int, advice Advice, ordinal int) error
	// Prefetch queues a move of a range to a device or the [CPU].
	Prefetch(addr Addr, size, ordinal int, s Stream) error
}

// An Attachment says who may touch a managed allocation where [Info.ExclusiveManaged] holds.
type Attachment uint8

// The attachments. They have the vendors' numbers.
const (
	ToAllStreams Attachment = 1 // any stream may, and the CPU only while the whole device is idle
	ToHost       Attachment = 2 // the CPU may at any time, and no stream
	ToOneStream  Attachment = 4 // the stream of the call may, and the CPU while that stream is idle
)

// An Attacher is a [Device] that changes the attachment of managed memory.
type Attacher interface {
	// Attach queues the change for the whole of what Alloc returned. ToOneStream needs a stream other than 0.
	Attach(addr Addr, to Attachment, s Stream) error
}

// A Registrar is a [Device] that pins memory which the user mapped.
type Registrar interface {
	// Register pins a range outside Go's heap.
	Register(addr Addr, size int, readOnly bool) error
	// Unregister takes the address that Register was given.
	Unregister(addr Addr) error
	// DeviceAddr returns where kernels see a pinned address. It can differ for registered and write-combined memory.
	DeviceAddr(host Addr) (Addr, error)
}

// Pool is the handle of one of the driver's own stream-ordered pools.
type Pool uintptr

// An AsyncAllocator is a [Device] with stream-ordered pools of its own.
type AsyncAllocator interface {
	// NewPool makes a pool that keeps up to keep idle bytes across synchronizations.
	NewPool(keep int) (Pool, error)
	// DefaultPool returns the device's shared pool, which must not be destroyed.
	DefaultPool() (Pool, error)
	// DestroyPool takes effect once the pool's last block is freed.
	DestroyPool(p Pool) error
	// AllocAsync returns device memory, aligned to 256, for work queued on s from now on.
	AllocAsync(p Pool, size int, s Stream) (Addr, error)
	// FreeAsync frees behind the work queued on s.
	FreeAsync(addr Addr, s Stream) error
	// TrimPool gives back idle memory until at most keep bytes are reserved.
	TrimPool(p Pool, keep int) error
	// PoolReserved returns the bytes that the pool holds.
	PoolReserved(p Pool) (int, error)
}

// A PoolPeakReader is an [AsyncAllocator] that keeps the peak size of its pools.
type PoolPeakReader interface {
	// TakePoolPeak returns the most bytes that the pool has held since the last call.
	TakePoolPeak(p Pool) (int, error)
}

// Page is the handle of a piece of physical memory, which is mapped whole or not at all.
type Page uintptr

// A Pager is a [Device] with virtual memory. Addresses and sizes are multiples of the granularity.
// No method is on any stream or waits for one.
type Pager interface {
	// Granularity returns the size of the smallest page.
	Granularity() (int, error)
	// Reserve sets aside addresses. The alignment, a power of two, is honoured.
	Reserve(size, align int) (Addr, error)
	// Unreserve frees a whole reservation in which nothing is mapped.
	Unreserve(addr Addr, size int) error
	// NewPage takes memory from the device. Only a shareable page can be exported.
	NewPage(size int, shareable bool) (Page, error)
	// ReleasePage gives back a page that is mapped nowhere.
	ReleasePage(p Page) error
	// Map puts a page at unmapped, reserved addresses. It is inaccessible until granted.
	Map(addr Addr, size int, p Page) error
	// Grant lets devices read and write a run of whole mappings.
	Grant(addr Addr, size int, ordinals ...int) error
	// Unmap undoes exactly one Map. All work on those addresses must have completed.
	Unmap(addr Addr, size int) error
}

// Graph is the handle of captured work that is ready to launch.
type Graph uintptr

// A Capturer is a [Device] that records work into graphs. Allocation, frees and queries of unrelated events stay
// legal on every thread during a capture. A stream joins one by waiting for an event recorded in it.
type Capturer interface {
	// BeginCapture makes s record work and not run it.
	BeginCapture(s Stream) error
	// EndCapture may be called from any thread. It ends the capture even when it fails, if the driver can. A stream that
	// is still capturing after a failure is good only for DestroyStream, and its events only for a new record.
	EndCapture(s Stream) (Graph, error)
	// Capturing reports whether s is in a capture, valid or spoilt, whoever began it.
	Capturing(s Stream) (bool, error)
	// Launch queues a graph's work.
	Launch(g Graph, s Stream) error
	// DestroyGraph returns at once, and queued launches go on.
	DestroyGraph(g Graph) error
}

// A PeerLinker is a [Device] that reaches other devices of its back end.
type PeerLinker interface {
	// EnablePeer lets this device use memory from peer's Alloc; pages need [Pager.Grant]. Repeating it succeeds.
	// If the two are not linked, the error matches [ErrUnsupported].
	EnablePeer(peer Device) error
	// CopyPeer queues a copy between two devices' memory, pages included, with or without peer access.
	CopyPeer(dst Addr, dstDevice Device, src Addr, srcDevice Device, size int, s Stream) error
}

// Token names an allocation or an event to another process.
type Token [64]byte

// A Sharer is a [Device] that shares memory with other processes. None can import what it exported itself.
type Sharer interface {
	// Base returns the plain device allocation that holds addr.
	Base(addr Addr) (base Addr, size int, err error)
	// ExportMemory names a whole allocation, given its base.
	ExportMemory(base Addr) (Token, error)
	// ImportMemory maps an allocation. A token must not be imported again while it is open.
	ImportMemory(t Token) (Addr, error)
	// CloseMemory undoes ImportMemory.
	CloseMemory(base Addr) error
	// ExportEvent names an event made with [Interprocess].
	ExportEvent(e Event) (Token, error)
	// ImportEvent returns an event to wait for or query, and then destroy.
	ImportEvent(t Token) (Event, error)
	// ExportPage returns a file descriptor for a shareable page, which the caller closes.
	ExportPage(p Page) (fd int, err error)
	// ImportPage returns the page behind a descriptor, to be mapped, granted and in the end released.
	ImportPage(fd int) (Page, error)
}
