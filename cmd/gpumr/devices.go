package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpumr/gpumr/internal/units"
	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/driver"
)

func (a *app) devicesCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "devices",
		Short:             "List the GPUs, and say why a back end is absent",
		Example:           "  gpumr devices",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(*cobra.Command, []string) error {
			var text strings.Builder
			for _, name := range driver.Names() {
				backend, _ := driver.Lookup(name)
				text.WriteString(describeBackend(backend))
			}
			return a.print(text.String())
		},
	}
}

func describeBackend(backend driver.Driver) (text string) {
	const nameWidth = 9
	line := func(name, about string) string {
		return fmt.Sprintf("%-*s%s\n", nameWidth, name, plainLines(about, strings.Repeat(" ", nameWidth)))
	}
	devices, err := backend.Count()
	if err != nil {
		return line(backend.Name(), "absent: "+err.Error())
	}
	for ordinal := range devices {
		about, err := describeDevice(backend, ordinal)
		if err != nil {
			about = "unusable: " + err.Error()
		}
		text += line(fmt.Sprintf("%s:%d", backend.Name(), ordinal), about)
	}
	return text
}

func describeDevice(backend driver.Driver, ordinal int) (string, error) {
	dev, err := mr.OpenDriver(backend, ordinal)
	if err != nil {
		return "", err
	}
	info := dev.Info()
	free, err := dev.FreeMemory()
	return fmt.Sprintf("%s, %s, %s free\ndriver: %s; paging: %s; async pools: %s",
		info.Name, units.Format(info.Memory), units.Format(free),
		info.DriverVersion, describeSupport(info.Paging), describeSupport(info.AsyncPools),
	), errors.Join(err, dev.Close())
}

func describeSupport(s driver.Support) string {
	switch s {
	case driver.Unsupported:
		return "no"
	case driver.OptIn:
		return "opt-in"
	}
	return "yes"
}
