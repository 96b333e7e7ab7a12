//go:build cgo

package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheLibraryGetsWhatGoHasLeftOfTheLimit(t *testing.T) {
	var out strings.Builder
	run("sim", &out)
	assert.Regexp(t, `^out of memory: limit refused 32 MiB with 16 MiB of 64 MiB free.*\nblocks served: 2\n$`,
		out.String())
}
