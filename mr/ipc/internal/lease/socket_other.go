//go:build !linux

package lease

import (
	"context"
	"fmt"
	"net"
	"os"

	"github.com/gpumr/gpumr/mr/driver"
)

// errPlatform keeps the functions below from being called.
var errPlatform = fmt.Errorf("%w: sharing between processes needs Linux", driver.ErrUnsupported)

func dial(context.Context, *net.UnixAddr) (*net.UnixConn, error) { return nil, errPlatform }

func peerOf(*net.UnixConn) (pid, uid int, err error) { return 0, 0, errPlatform }

func hungUp(*net.UnixConn) bool { return true }

func packDescriptor(int) []byte { return nil }

func unpackDescriptor([]byte) *os.File { return nil }
