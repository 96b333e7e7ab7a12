package trace

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/gpumr/gpumr/mr/trace/internal/report"
)

// This file tells the program's own frames from those of libraries. It goes by where a file is installed and never by
// the name of a folder alone, since a project may be called anything.

// A distance says how far a frame is from the code that a reader can change.
type distance int

const (
	ownCode          distance = iota
	backwardStep              // all there is to go by in PyTorch's backward pass, which has no Python frames
	installedPackage          // such as a model from a library of them
	framework                 // PyTorch itself, or the language's standard library
	operator
	internals
)

const autograd = "torch::autograd::generated::"

var (
	pythonFile      = regexp.MustCompile(`\.py$|/<[^/]*>$`)
	pythonPackage   = regexp.MustCompile(`^(.*/)(?:site|dist)-packages/([^/]*)`)
	pythonStandard  = regexp.MustCompile(`/lib(64)?/python\d\.\d+t?/|/(Python\d+|cpython-\d)[^/]*/Lib/|/<frozen `)
	pythonGenerated = regexp.MustCompile(`/torchinductor_[^/]*/|/<eval_with_key>`)
	// torchSource matches files that only PyTorch has. They give away a checkout of it that is used in place.
	torchSource = regexp.MustCompile(`^(.*/torch/)(nn/modules/module|_tensor|_ops|autograd/graph|utils/_contextlib)\.py$`)

	goModuleVersion = regexp.MustCompile(`@v\d+\.\d+\.\d+[^/]*/`)
	// goOwnLibrary matches gpumr's packages, which a program may take from a checkout and not from the module cache.
	goOwnLibrary    = regexp.MustCompile(`^github\.com/gpumr/gpumr/(mr($|/)|internal/|contrib/(internal/|[^/]+$))`)
	goStandardRoots = strings.Fields(`archive bufio bytes compress container context crypto database encoding expvar
		flag fmt hash html image internal io iter log maps mime net os path reflect runtime slices sort strings sync
		testing text time`)
)

// frameDistances returns the distance of each frame.
func frameDistances(frames []Frame) []distance {
	// Many frames share a file, and each file is judged once.
	files, pythonFiles := make([]string, len(frames)), map[string]distance{}
	for i, f := range frames {
		files[i] = "/" + strings.ReplaceAll(f.File, `\`, "/")
		pythonFiles[files[i]] = internals
	}
	frameworkFolders := map[string]bool{}
	for file := range pythonFiles {
		if !pythonFile.MatchString(file) && !pythonGenerated.MatchString(file) {
			delete(pythonFiles, file)
		} else if match := torchSource.FindStringSubmatch(file); match != nil {
			frameworkFolders[match[1]] = true
		} else if match := pythonPackage.FindStringSubmatch(file); match != nil && strings.HasSuffix(match[1], "/Lib/") {
			frameworkFolders[match[1]] = true // on Windows the standard library lies beside site-packages
		}
	}
	for file := range pythonFiles {
		pythonFiles[file] = pythonDistance(file, frameworkFolders)
	}

	distances := make([]distance, len(frames))
	for i, f := range frames {
		if d, python := pythonFiles[files[i]]; python {
			distances[i] = d
		} else if strings.HasSuffix(f.File, ".go") {
			distances[i] = goDistance(f.Function, files[i])
		} else {
			distances[i] = nativeDistance(f.Function)
		}
	}
	return distances
}

func pythonDistance(file string, frameworkFolders map[string]bool) distance {
	if match := pythonPackage.FindStringSubmatch(file); match != nil {
		if name := match[2]; name == "torch" || name == "einops" {
			return framework
		}
		return installedPackage
	}
	for i := range len(file) {
		if file[i] == '/' && frameworkFolders[file[:i+1]] {
			return framework
		}
	}
	if pythonStandard.MatchString(file) || pythonGenerated.MatchString(file) {
		return framework
	}
	return ownCode
}

func goDistance(function, file string) distance {
	// The import path ends at the first dot after its last slash. Dots before that one are escaped.
	parent, rest := path.Split(function)
	name, _, _ := strings.Cut(rest, ".")
	importPath, folder := parent+strings.ReplaceAll(name, "%2e", "."), path.Dir(file)
	root, _, _ := strings.Cut(importPath, "/")
	switch {
	case importPath == "main": // also when go install has built it in the module cache
		return ownCode
	case slices.Contains(goStandardRoots, root) && strings.HasSuffix(folder, "/"+importPath):
		return framework
	case goModuleVersion.MatchString(file), strings.Contains(root, ".") && strings.HasSuffix(folder, "/vendor/"+importPath):
		return installedPackage
	case goOwnLibrary.MatchString(importPath) && !strings.HasSuffix(file, "_test.go"):
		return installedPackage
	}
	return ownCode
}

func nativeDistance(function string) distance {
	switch {
	case strings.HasPrefix(function, autograd) || strings.Contains(function, "::AccumulateGrad::apply"):
		return backwardStep
	case strings.Contains(function, "empty"): // what every operator allocates with
	case strings.HasPrefix(function, "at::native::") || strings.HasPrefix(function, "at::_ops::"):
		return operator
	}
	return internals
}

func reportFrames(frames []Frame, distances []distance) []report.Frame {
	reported := make([]report.Frame, len(frames))
	for i, f := range frames {
		reported[i] = report.Frame{Function: f.Function, Library: distances[i] > backwardStep}
		if short := shortName(f.Function); short != f.Function {
			reported[i].Short = short
		}
		if f.Line > 0 {
			reported[i].Place = fmt.Sprintf("%s:%d", f.File, f.Line)
		} else if f.File != "??" { // PyTorch's word for unknown
			reported[i].Place = f.File
		}
	}
	return reported
}

var namespaces = strings.NewReplacer("(anonymous namespace)::", "", autograd+"details::", "", autograd, "")

// shortName cuts a C++ function's parameters and long namespaces, and the folders of a Go function's package.
func shortName(function string) string {
	if strings.Contains(function, "::") {
		function, _, _ = strings.Cut(namespaces.Replace(function), "(")
		return function
	}
	if folders, name := path.Split(function); strings.Contains(name, ".") && !strings.ContainsAny(folders, " <") {
		return name
	}
	return function
}
