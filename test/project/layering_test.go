package project

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// rows are the public packages, lowest first. A package depends only on rows below its own.
var rows = [][]string{
	{"mr/driver"},
	{"mr/driver/cuda", "mr/driver/hip", "mr/driver/metal", "mr/driver/sim"},
	{"mr/driver/all"},
	{"mr"},
	{"mr/device", "mr/managed", "mr/pinned", "mr/host"},
	{"mr/pool", "mr/adapt", "mr/models"},
	{"mr/trace", "mr/ipc", "mr/transfer"},
	{"mr/caching", "mr/mrtest", "mr/profile"},
}

func rowOf(pkg string) int {
	return slices.IndexFunc(rows, func(row []string) bool { return slices.Contains(row, pkg) })
}

// dependencies returns all that each public package imports, directly or not, with our module's path cut off.
func dependencies(t *testing.T) map[string][]string {
	all := map[string][]string{}
	listing := run(t, root, nil, "go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "./mr/...")
	for line := range strings.Lines(strings.ReplaceAll(listing, module+"/", "")) {
		if words := strings.Fields(line); !isInternal(words[0]) {
			all[words[0]] = words[1:]
		}
	}
	require.Contains(t, all["mr/pool"], "mr")
	return all
}

func TestPackagesDependOnlyOnLowerRows(t *testing.T) {
	for pkg, deps := range dependencies(t) {
		require.NotEqual(t, -1, rowOf(pkg), "%s has no row", pkg)
		for _, dep := range deps {
			assert.Less(t, rowOf(dep), rowOf(pkg), "%s depends on %s", pkg, dep)
		}
	}
}

func TestOnlyTheRealBackEndsLinkPurego(t *testing.T) {
	real := []string{"mr/driver/cuda", "mr/driver/hip", "mr/driver/metal", "mr/driver/all"}
	for pkg, deps := range dependencies(t) {
		if !slices.Contains(real, pkg) {
			assert.NotContains(t, deps, "github.com/ebitengine/purego", pkg)
		}
	}
}

func TestTheCorePackageLinksNoSizeParser(t *testing.T) {
	deps := dependencies(t)["mr"]
	require.Contains(t, deps, "internal/units")
	assert.NotContains(t, deps, "regexp")
	assert.NotContains(t, deps, "math/big")
}

// Anything else in an init function would let a package change another's behaviour merely by being imported.
func TestInitFunctionsOnlyRegisterDrivers(t *testing.T) {
	positions, registrations := token.NewFileSet(), 0
	for path, text := range files(t, ".go") {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(positions, path, text, parser.SkipObjectResolution)
		require.NoError(t, err)
		for _, declaration := range file.Decls {
			function, ok := declaration.(*ast.FuncDecl)
			if !ok || function.Name.Name != "init" || function.Recv != nil {
				continue
			}
			for _, statement := range function.Body.List {
				if registersDriver(statement) {
					registrations++
				} else {
					t.Errorf("%v: init does more than call driver.Register", positions.Position(statement.Pos()))
				}
			}
		}
	}
	assert.Positive(t, registrations)
}

func registersDriver(statement ast.Stmt) bool {
	expression, ok := statement.(*ast.ExprStmt)
	if !ok {
		return false
	}
	call, ok := expression.X.(*ast.CallExpr)
	return ok && types.ExprString(call.Fun) == "driver.Register"
}

func TestOnlyContribUsesCgo(t *testing.T) {
	const withCgo = `{{if .CgoFiles}}{{.ImportPath}}{{end}}`
	assert.Empty(t, strings.TrimSpace(run(t, root, []string{"CGO_ENABLED=1"}, "go", "list", "-f", withCgo, "./...")))
}

func TestHeavyDependenciesStayOutOfTheModuleGraph(t *testing.T) {
	graph := run(t, root, nil, "go", "mod", "graph")
	require.Contains(t, graph, "purego")
	for _, heavy := range []string{"apache/arrow", "prometheus", "gorgonia", "onnxruntime"} {
		assert.NotContains(t, graph, heavy)
	}
}
