package browsertest

import (
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/device"
	"github.com/gpumr/gpumr/mr/mrtest"
	"github.com/gpumr/gpumr/mr/profile"
)

// A goTrainer is a Go program that keeps 64 MiB from each step. Like the PyTorch run, it allocates through one helper.
type goTrainer struct {
	resource mr.MemoryResource[device.Ptr]
	frees    []func() error
}

func (g *goTrainer) newBuffer(mebibytes int) error {
	buffer, err := mr.Make[byte](g.resource, mebibytes*mib, nil)
	if err == nil {
		g.frees = append(g.frees, buffer.Free)
	}
	return err
}

func (g *goTrainer) freeFrom(t *testing.T, first int) {
	for _, free := range g.frees[first:] {
		require.NoError(t, free())
	}
	g.frees = g.frees[:first]
}

func (g *goTrainer) rememberHidden() error { return g.newBuffer(64) }

func (g *goTrainer) step(t *testing.T) error {
	if err := g.rememberHidden(); err != nil {
		return err
	}
	defer g.freeFrom(t, len(g.frees))
	for range 4 {
		if err := g.newBuffer(512); err != nil {
			return err
		}
	}
	return nil
}

func TestTheLivePageOfAGoProgramWithNoPool(t *testing.T) {
	dev, _ := mrtest.Device(t)
	g := goTrainer{resource: adapt.Observe(adapt.Limit(device.New(dev), 5<<30), &adapt.History{})}
	defer g.freeFrom(t, 0)
	err := g.newBuffer(2048)
	for err == nil {
		err = g.step(t)
	}
	require.ErrorIs(t, err, mr.ErrOutOfMemory)
	server := httptest.NewServer(profile.Handler(g.resource))
	defer server.Close()

	p := visit(t, strings.Replace(server.URL, "127.0.0.1", plainHost, 1)+"/report.html")
	p.screenshot("live")
	assert.Contains(t, p.text("#figures"), "Peak reserved unknown Live at the end 3.06 GiB")
	assert.Regexp(t, `512 MiB failed .* Live 4.56 GiB Reserved unknown`, p.text("#failure"))
	assert.Contains(t, p.hover("#timeline", 0.5, 0.5), "Reserved unknown")
	assert.Regexp(t, `Grew steadily: \+1 GiB .*newBuffer .* from \S+rememberHidden live_test.go:\d+ ← `, p.text("#finding"))
	assert.NotContains(t, p.text("#finding"), "tRunner", "the standard library is not the program's own code")

	require.False(t, eval[bool](p, "isSecureContext"))
	p.click("#picked .copy")
	assert.Regexp(t, `(?s)newBuffer .*rememberHidden .*testing.tRunner`, p.clipboard())
}
