package project

// The record of a module's API has one sorted line for each exported declaration, method and field, in the style of
// the api folder of Go itself. The script .ci/api runs this file's test on every module.

import (
	"flag"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	apiModules = flag.String("api.modules", ".", "the `folders` of the modules to compare, with commas between")
	apiRecord  = flag.Bool("api.record", false, "write the record of the API, and do not compare with it")
)

func TestTheAPIMatchesItsRecord(t *testing.T) {
	for dir := range strings.SplitSeq(*apiModules, ",") {
		name := ".ci/released/" + path.Base(path.Join(module, dir)) + ".txt"
		var lines []string
		for _, pkg := range publicPackages(t, filepath.Join(root, dir)) {
			lines = append(lines, describePackage(pkg)...)
		}
		require.NotEmpty(t, lines)
		slices.Sort(lines)
		if *apiRecord {
			require.NoError(t, os.WriteFile(filepath.Join(root, name), []byte(strings.Join(lines, "\n")+"\n"), 0o644))
			continue
		}
		text, err := os.ReadFile(filepath.Join(root, name))
		require.NoError(t, err)
		recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
		if changes := diff(recorded, lines); changes != "" {
			t.Errorf("the API differs from %s; if that is intended, run .ci/api record\n%s", name, changes)
		}
	}
}

func TestTheRecordShowsAllThatAProgramCanUse(t *testing.T) {
	const source = `package p
		const Max = 1 << 4
		var Hook func(name string, more ...int) (ok bool)
		func Make[T any, P ~int](p P) *Box[T] { return nil }
		type Box[T any] struct { base; Value T; hidden int }
		func (b *Box[T]) Get() T { return b.Value }
		type base struct{ Size int }
		func (base) Close() error { return nil }
		func (base) secret() {}
		type Base = base
		type Pointer interface { ~uintptr; Kind() Kind; sealed() }
		type Kind uint8`
	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, "p.go", source, 0)
	require.NoError(t, err)
	pkg, err := new(types.Config).Check(module+"/p", positions, []*ast.File{file}, nil)
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{
		"pkg p, const Max untyped int = 16",
		"pkg p, func Make[T any, P ~int](P) *Box[T]",
		"pkg p, method (*Box[T]) Get() T",
		"pkg p, method (Base) Close() error",
		"pkg p, method (Box[T]) Close() error",
		"pkg p, type Base = base",
		"pkg p, type Base struct",
		"pkg p, type Base struct, Size int",
		"pkg p, type Box[T any] struct",
		"pkg p, type Box[T any] struct, Size int",
		"pkg p, type Box[T any] struct, Value T",
		"pkg p, type Kind uint8",
		"pkg p, type Pointer interface",
		"pkg p, type Pointer interface, Kind() Kind",
		"pkg p, type Pointer interface, embedded ~uintptr",
		"pkg p, type Pointer interface, unexported methods",
		"pkg p, var Hook func(string, ...int) bool",
	}, describePackage(pkg))
	assert.Equal(t, "- a\n+ c\n", diff([]string{"a", "b"}, []string{"b", "c"}))
}

// diff lists in order the lines that only before has, marked -, and those that only after has, marked +.
func diff(before, after []string) (text string) {
	marks := map[string]string{}
	for _, line := range before {
		marks[line] += "-"
	}
	for _, line := range after {
		marks[line] += "+"
	}
	for _, line := range slices.Sorted(maps.Keys(marks)) {
		if marks[line] != "-+" {
			text += marks[line] + " " + line + "\n"
		}
	}
	return text
}

func isInternal(pkg string) bool { return strings.Contains(pkg+"/", "/internal/") }

// publicPackages returns the packages of the module in dir that other modules can import, as the compiler sees them.
func publicPackages(t *testing.T, dir string) (packages []*types.Package) {
	list := func(args ...string) []string {
		listing := run(t, dir, nil, "go", append([]string{"list"}, args...)...)
		return strings.FieldsFunc(listing, func(r rune) bool { return r == '\n' })
	}
	const importable = `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`
	paths := slices.DeleteFunc(list("-f", importable, "./..."), isInternal)
	compiled := map[string]string{} // the file with each package's export data
	for _, line := range list(append([]string{"-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}"}, paths...)...) {
		pkg, file, _ := strings.Cut(line, " ")
		compiled[pkg] = file
	}
	open := func(pkg string) (io.ReadCloser, error) { return os.Open(compiled[pkg]) }
	loader := importer.ForCompiler(token.NewFileSet(), "gc", open)
	for _, name := range paths {
		pkg, err := loader.Import(name)
		require.NoError(t, err)
		packages = append(packages, pkg)
	}
	return packages
}

// A description gathers the lines of one package.
type description struct {
	pkg   *types.Package
	lines []string
}

func describePackage(pkg *types.Package) []string {
	d := description{pkg: pkg}
	for _, name := range pkg.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		switch object := pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			d.add("const %s %s = %s", name, d.text(object.Type()), object.Val().ExactString())
		case *types.Var:
			d.add("var %s %s", name, d.text(object.Type()))
		case *types.Func:
			d.add("func %s%s%s", name, d.typeParameters(object.Signature().TypeParams()), d.signature(object))
		case *types.TypeName:
			d.addType(object)
		}
	}
	return d.lines
}

func (d *description) add(format string, args ...any) {
	d.lines = append(d.lines, "pkg "+strings.TrimPrefix(d.pkg.Path(), module+"/")+", "+fmt.Sprintf(format, args...))
}

// addType adds a type with its fields and methods. An alias has them only if its target has no lines of its own.
func (d *description) addType(object *types.TypeName) {
	parameters := object.Type().(interface{ TypeParams() *types.TypeParamList }).TypeParams()
	heading := "type " + object.Name() + d.typeParameters(parameters)
	t := types.Unalias(object.Type())
	if object.IsAlias() {
		d.add("%s = %s", heading, d.text(t))
		if target, ok := t.(*types.Named); !ok || target.Obj().Exported() && !isInternal(target.Obj().Pkg().Path()) {
			return
		}
	}
	switch underlying := t.Underlying().(type) {
	case *types.Interface:
		d.addInterface(heading+" interface", underlying)
		return
	case *types.Struct:
		d.add("%s struct", heading)
		d.addFields(heading+" struct", underlying)
	default:
		d.add("%s %s", heading, d.text(underlying))
	}

	receiver := object.Name()
	var names []string
	for parameter := range parameters.TypeParams() {
		names = append(names, parameter.Obj().Name())
	}
	if names != nil {
		receiver += "[" + strings.Join(names, ", ") + "]"
	}
	d.addMethods(receiver, t)
}

// addMethods adds a type's own methods, and those that its embedded fields promote.
func (d *description) addMethods(receiver string, t types.Type) {
	ofValue := types.NewMethodSet(t)
	for selection := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		method, star := selection.Obj(), ""
		if ofValue.Lookup(method.Pkg(), method.Name()) == nil {
			star = "*"
		}
		if method.Exported() {
			d.add("method (%s%s) %s%s", star, receiver, method.Name(), d.signature(method))
		}
	}
}

func (d *description) addInterface(heading string, t *types.Interface) {
	d.add("%s", heading)
	for embedded := range t.EmbeddedTypes() {
		if plain, ok := embedded.Underlying().(*types.Interface); !ok || !plain.IsMethodSet() {
			d.add("%s, embedded %s", heading, d.text(embedded)) // it restricts the types of a constraint
		}
	}
	sealed := false
	for method := range t.Methods() {
		if sealed = sealed || !method.Exported(); method.Exported() {
			d.add("%s, %s%s", heading, method.Name(), d.signature(method))
		}
	}
	if sealed {
		d.add("%s, unexported methods", heading)
	}
}

// addFields adds a struct's exported fields, and those that an unexported embedded struct promotes.
func (d *description) addFields(heading string, t *types.Struct) {
	for field := range t.Fields() {
		switch {
		case field.Exported() && field.Embedded():
			d.add("%s, embedded %s", heading, d.text(field.Type()))
		case field.Exported():
			d.add("%s, %s %s", heading, field.Name(), d.text(field.Type()))
		case field.Embedded():
			embedded := field.Type()
			if pointer, ok := embedded.(*types.Pointer); ok {
				embedded = pointer.Elem()
			}
			if inner, ok := embedded.Underlying().(*types.Struct); ok {
				d.addFields(heading, inner)
			}
		}
	}
}

// typeParameters returns a list such as "[T any, P Pointer]", or "" if there are none.
func (d *description) typeParameters(list *types.TypeParamList) string {
	var parameters []string
	for parameter := range list.TypeParams() {
		parameters = append(parameters, parameter.Obj().Name()+" "+d.text(parameter.Constraint()))
	}
	if parameters == nil {
		return ""
	}
	return "[" + strings.Join(parameters, ", ") + "]"
}

func (d *description) signature(function types.Object) string {
	return strings.TrimPrefix(d.text(function.Type()), "func")
}

// text writes a type as the package's own source would.
func (d *description) text(t types.Type) string {
	return types.TypeString(withoutNames(t), func(other *types.Package) string {
		if other == d.pkg {
			return ""
		}
		return other.Name()
	})
}

// withoutNames drops the names of a function's parameters and results, on which no caller depends.
func withoutNames(t types.Type) types.Type {
	function, ok := t.(*types.Signature)
	if !ok {
		return t
	}
	strip := func(tuple *types.Tuple) *types.Tuple {
		var unnamed []*types.Var
		for v := range tuple.Variables() {
			unnamed = append(unnamed, types.NewParam(token.NoPos, nil, "", withoutNames(v.Type())))
		}
		return types.NewTuple(unnamed...)
	}
	parameters, results := strip(function.Params()), strip(function.Results())
	return types.NewSignatureType(nil, nil, nil, parameters, results, function.Variadic())
}
