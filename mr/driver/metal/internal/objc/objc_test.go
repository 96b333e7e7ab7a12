package objc_test

import (
	"path/filepath"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/internal/testkit/cbuild"
	"github.com/gpumr/gpumr/mr/driver/metal/internal/fakemetal"
	"github.com/gpumr/gpumr/mr/driver/metal/internal/objc"
)

func TestLoadNamesWhatIsMissing(t *testing.T) {
	_, err := objc.Load(filepath.Join(t.TempDir(), "absent"))
	assert.ErrorContains(t, err, "absent")

	sources := fstest.MapFS{"partial.c": {Data: []byte("void objc_msgSend(void) {}")}}
	_, err = objc.Load(cbuild.Library{Name: "partial", Sources: sources}.Private(t))
	assert.ErrorContains(t, err, "sel_registerName")
}

func TestNilAnswersZero(t *testing.T) {
	var none objc.Object
	assert.True(t, none.Retain().IsNil())
	assert.Zero(t, none.Int("length"))
	assert.Zero(t, none.Float("GPUEndTime"))
	assert.Empty(t, none.Text("name"))
	assert.False(t, none.Responds("name"))
}

func TestMessagesCarryEachType(t *testing.T) {
	fake := fakemetal.New(t, "")
	runtime, err := objc.Load(fake.Path)
	require.NoError(t, err)
	defer runtime.Push().Pop()
	device := runtime.Wrap(fake.Call("MTLCreateSystemDefaultDevice"))
	defer device.Release()

	assert.Equal(t, "Fake M1", device.Text("name"))
	assert.Equal(t, 1<<30, device.Int("maxBufferLength"))
	assert.True(t, device.Bool("hasUnifiedMemory"))
	fake.Set(fakemetal.Unified, 0)
	assert.False(t, device.Bool("hasUnifiedMemory"), "the upper bytes of a BOOL are junk")
	assert.True(t, device.Responds("name"))
	assert.False(t, device.Responds("commit"))
	assert.True(t, runtime.Class("NSNothing").IsNil())
	assert.True(t, runtime.String("text").Responds("UTF8String"))

	process := runtime.Class("NSProcessInfo").Object("processInfo")
	assert.EqualValues(t, 1, byte(process.SendTriples("isOperatingSystemAtLeastVersion:", objc.Triple{14, 5, 0})))
	assert.EqualValues(t, 0, byte(process.SendTriples("isOperatingSystemAtLeastVersion:", objc.Triple{14, 5, 1})))
}
