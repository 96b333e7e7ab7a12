package fakegpu

import (
	"bytes"
	"debug/elf"
	"embed"
	"fmt"
	"os"

	"github.com/gpumr/gpumr/internal/testkit/cbuild"
)

//go:embed c
var sources embed.FS

// A Flavour is the vendor that the fake imitates. It is also the name of that back end.
type Flavour string

// The flavours.
const (
	CUDA Flavour = "cuda"
	HIP  Flavour = "hip"
)

// Flavours returns both, for a test to loop over.
func Flavours() []Flavour { return []Flavour{CUDA, HIP} }

// Env returns the name of the environment variable that points the registered back end at a library.
func (f Flavour) Env() string {
	if f == HIP {
		return "GPUMR_HIP_LIBRARY"
	}
	return "GPUMR_CUDA_LIBRARY"
}

// WriteFile writes the library, with the default settings, for any program to load. Until [Attach] is called on it,
// it prints its violations to standard error.
func (f Flavour) WriteFile(path string) error {
	if f != CUDA && f != HIP {
		return fmt.Errorf("fakegpu: no flavour %q: there are %v", f, Flavours())
	}
	return f.library().WriteFile(path)
}

func (f Flavour) library(extra ...string) cbuild.Library {
	// Binding symbols at link time keeps copies apart, and lets hide rename any of them.
	flags := []string{"-O1", "-ftree-vectorize", fmt.Sprintf("-Wl,-Bsymbolic,-z,defs,--version-script=c/%s.map", f)}
	if f == HIP {
		flags = append(flags, "-DFAKE_HIP")
	}
	return cbuild.Library{Name: "libfake" + string(f), Sources: sources, Flags: append(flags, extra...)}
}

// hide misspells names in a library's symbol table, so that the loader cannot find them.
func hide(path string, names []string) error {
	if len(names) == 0 {
		return nil
	}
	image, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	file, err := elf.NewFile(bytes.NewReader(image))
	if err != nil {
		return err
	}
	section := file.Section(".dynstr")
	table := image[section.Offset:][:section.Size]
	for _, name := range names {
		at := bytes.Index(table, []byte("\x00"+name+"\x00"))
		if at < 0 {
			return fmt.Errorf("fakegpu: no symbol %q to hide", name)
		}
		table[at+1] = '_'
	}
	return os.WriteFile(path, image, 0o755)
}
