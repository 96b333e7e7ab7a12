package sim_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr/driver"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

func TestAContextIsCurrentOnlyForTheCallerOfDo(t *testing.T) {
	gpu := sim.New(sim.Config{})
	dev, err := gpu.Open(0)
	require.NoError(t, err)
	defer dev.Close()
	require.NoError(t, dev.Do(func() error {
		elsewhere := make(chan error)
		go func() {
			_, err := gpu.Current()
			elsewhere <- err
		}()
		require.ErrorIs(t, <-elsewhere, driver.ErrNoDevice)
		_, err := gpu.Current()
		return err
	}))
}
