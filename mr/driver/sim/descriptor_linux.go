package sim

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/gpumr/gpumr/mr/driver"
)

// tokenToDescriptor puts the token in a file, so that a duplicate of the descriptor names the same page.
func tokenToDescriptor(t driver.Token) (int, error) {
	fd, err := unix.MemfdCreate("sim-page", unix.MFD_CLOEXEC)
	if err != nil {
		return 0, err
	}
	if _, err := unix.Write(fd, t[:]); err != nil {
		return 0, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

func descriptorToToken(fd int) (t driver.Token, err error) {
	_, err = unix.Pread(fd, t[:], 0)
	return t, err
}
