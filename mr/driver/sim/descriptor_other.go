//go:build !linux

package sim

import "github.com/gpumr/gpumr/mr/driver"

func tokenToDescriptor(driver.Token) (int, error) { return 0, driver.ErrUnsupported }

func descriptorToToken(int) (driver.Token, error) { return driver.Token{}, driver.ErrUnsupported }
