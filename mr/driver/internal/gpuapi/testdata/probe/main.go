// Probe loads a vendor's real library and prints, as JSON, what it finds. The tests run it as a program of its own,
// since a library that is loaded stays loaded, and may be unwelcome in a test binary.
//
//	probe cuda|hip LIBRARY SYMBOL...
package main

import (
	"encoding/json"
	"errors"
	"log"
	"os"
	"regexp"
	"runtime"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/cuda"
	"github.com/gpumr/gpumr/mr/driver/hip"
	"github.com/gpumr/gpumr/mr/driver/internal/dl"
)

type report struct {
	Devices     int
	Error       string
	NoDevice    bool
	Missing     []string // the symbols that the library lacks
	WrongSuffix []string // those that are not what CUDA 11.8 binds their bare name to
}

func main() {
	runtime.LockOSThread()
	vendor, path, symbols := os.Args[1], os.Args[2], os.Args[3:]
	newBackend := func() driver.Driver {
		if vendor == "hip" {
			return hip.New(hip.Options{Library: path})
		}
		return cuda.New(cuda.Options{Library: path})
	}

	// As can happen in any Go program, one thread loads the library, and another calls it and then exits.
	loaded := make(chan error)
	go func() {
		_, err := newBackend().Count()
		loaded <- err
	}()
	<-loaded

	var r report
	var err error
	if r.Devices, err = newBackend().Count(); err != nil {
		r.Error, r.NoDevice = err.Error(), errors.Is(err, driver.ErrNoDevice)
	}
	runtime.GC() // which signals every Go thread, under whatever handlers the library has left

	lib, err := dl.Open(path)
	if err != nil {
		log.Fatal(err)
	}
	for _, name := range symbols {
		if entry, err := lib.Symbol(name); err != nil {
			r.Missing = append(r.Missing, name)
		} else if vendor == "cuda" && boundAtFloor(lib, name) != entry {
			r.WrongSuffix = append(r.WrongSuffix, name)
		}
	}
	if err := json.NewEncoder(os.Stdout).Encode(r); err != nil {
		log.Fatal(err)
	}
}

var suffix = regexp.MustCompile(`_v\d$`)

func boundAtFloor(lib *dl.Library, name string) (entry uintptr) {
	const floor, legacyStream = 11080, 1
	lookUp, err := lib.Symbol("cuGetProcAddress")
	if err != nil {
		log.Fatal(err)
	}
	bare := []byte(suffix.ReplaceAllString(name, "") + "\x00")
	purego.SyscallN(lookUp, uintptr(unsafe.Pointer(&bare[0])), uintptr(unsafe.Pointer(&entry)), floor, legacyStream)
	return entry
}
