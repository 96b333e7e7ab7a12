module github.com/gpumr/gpumr/contrib/cuclient/testdata/client

go 1.26.0

require (
	github.com/gpumr/gpumr v0.0.0
	gorgonia.org/cu v0.9.6
)

require (
	github.com/ebitengine/purego v0.11.3 // indirect
	github.com/google/uuid v1.1.1 // indirect
	github.com/pkg/errors v0.9.1 // indirect
	golang.org/x/exp v0.0.0-20261211212107-2c960c75c82f // indirect
	golang.org/x/sys v0.51.0 // indirect
)

replace github.com/gpumr/gpumr => ../../../..
