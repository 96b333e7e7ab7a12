// Package gpuapi is the CUDA and HIP back end. The two APIs are nearly one, so one body of code calls both, and what
// differs is data: a [Vendor], and a column of the symbol table.
//
// Every operation runs on a thread (thread.go), which locks the goroutine to its OS thread, makes the device's context
// current, owns the memory that C writes to, and puts everything back afterwards. A table of addresses
// (address_table.go) keeps bad frees from the driver, and the files stream_tracker*.go have the rules for HIP's streams,
// events and captures.
package gpuapi

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
)

// A Vendor is all that sets one API apart from the other.
type Vendor struct {
	name      string
	variable  string          // names the library in the environment
	libraries func() []string // where the library is looked for otherwise
	symbol    func(*function) string
	failures  map[code]failure // besides the common ones

	versionOf    func(reported int) version
	floor        version
	legacyStream version // the first to know the legacy stream's handle
	pagingFloor  version // the first whose virtual memory can be used: earlier ones cannot fill across mappings
	fdByValue    version // the first to import a descriptor itself, and not a pointer to it

	attributes attributes

	contexts             bool // a thread has a current context, and not a current device
	copyKind             bool // a copy takes its direction
	eventsPointToStreams bool // an event keeps a pointer to the stream that it was last recorded on
	endsCaptureOnce      bool // a capture whose end fails goes on for ever, and a second end crashes
	sharedEventsBlock    bool // waiting for another process's event blocks the host, and destroying one waits for the device
	freeOmitsCache       bool // an integrated device counts the page cache as taken
	knownFaults          bool // virtual memory and the async pool have lost data in some releases
	fragileExit          bool // the library's exit handlers can crash
}

// attributes are the numbers of the device attributes. Where one is 0 there is none to ask, and the feature is tried.
type attributes struct {
	managed, concurrentManaged, paging, pools, descriptors, sharedEvents, integrated uintptr
	rdma                                                                             uintptr // 0 means that pages have no such flag

	maxPitch uintptr // a number, and no feature
}

// CUDA is NVIDIA's driver API.
var CUDA = &Vendor{
	name:      "cuda",
	variable:  "GPUMR_CUDA_LIBRARY",
	libraries: cudaLibraries,
	symbol:    func(f *function) string { return f.cuda },
	failures:  cudaFailures,
	versionOf: func(n int) version { return version{n / 1000, n % 1000 / 10} },
	floor:     version{11, 8},
	attributes: attributes{
		managed: 83, concurrentManaged: 89, paging: 102, pools: 115, descriptors: 103, sharedEvents: 125,
		integrated: 18, rdma: 110, maxPitch: 11,
	},
	contexts:       true,
	freeOmitsCache: true,
}

// HIP is AMD's runtime.
var HIP = &Vendor{
	name:         "hip",
	variable:     "GPUMR_HIP_LIBRARY",
	libraries:    hipLibraries,
	symbol:       func(f *function) string { return f.hip },
	failures:     hipFailures,
	versionOf:    func(n int) version { return version{n / 1e7, n % 1e7 / 1e5} },
	floor:        version{6, 0},
	legacyStream: version{6, 3}, // the header of 6.2 names it, but its runtime takes it for a pointer
	pagingFloor:  version{6, 3},
	fdByValue:    version{7, 1},
	attributes: attributes{
		managed: 24, concurrentManaged: 9, paging: 89, pools: 88, integrated: 16, maxPitch: 58,
	},
	copyKind:             true,
	eventsPointToStreams: true,
	endsCaptureOnce:      true,
	sharedEventsBlock:    true,
	knownFaults:          true,
	fragileExit:          true,
}

func cudaLibraries() []string {
	if runtime.GOOS == "windows" {
		return []string{"nvcuda.dll"}
	}
	return []string{"libcuda.so.1"} // libcuda.so may be the toolkit's stub
}

func hipLibraries() []string {
	if runtime.GOOS == "windows" {
		return []string{"amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"}
	}
	folders := []string{""} // the loader's own search
	if root := os.Getenv("ROCM_PATH"); root != "" {
		folders = append(folders, filepath.Join(root, "lib"))
	}
	var paths []string
	for _, folder := range append(folders, "/opt/rocm/lib") {
		for _, name := range []string{"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"} {
			paths = append(paths, filepath.Join(folder, name))
		}
	}
	return paths
}

type version struct{ major, minor int }

func (v version) before(w version) bool {
	return cmp.Or(cmp.Compare(v.major, w.major), cmp.Compare(v.minor, w.minor)) < 0
}

func (v version) String() string { return fmt.Sprintf("%d.%d", v.major, v.minor) }
