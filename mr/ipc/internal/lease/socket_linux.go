package lease

import (
	"context"
	"errors"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

var errPlatform error

func dial(ctx context.Context, address *net.UnixAddr) (*net.UnixConn, error) {
	for ctx.Err() == nil {
		conn, err := net.DialUnix(address.Net, nil, address)
		if errors.Is(err, unix.ECONNREFUSED) {
			return nil, ErrGone
		}
		if !errors.Is(err, unix.EAGAIN) {
			return conn, err
		}
		time.Sleep(time.Millisecond) // the queue of callers is full
	}
	return nil, ctx.Err()
}

func peerOf(conn *net.UnixConn) (pid, uid int, err error) {
	err = control(conn, func(fd int) error {
		peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil {
			pid, uid = int(peer.Pid), int(peer.Uid)
		}
		return err
	})
	return pid, uid, err
}

// hungUp reports whether the other side is known to be done, without waiting.
func hungUp(conn *net.UnixConn) bool {
	return nil == control(conn, func(fd int) error {
		_, _, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
		if errors.Is(err, unix.ECONNRESET) {
			return nil
		}
		return err
	})
}

func control(conn *net.UnixConn, use func(fd int) error) error {
	socket, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	closedErr := socket.Control(func(fd uintptr) { err = use(int(fd)) })
	return errors.Join(closedErr, err)
}

func packDescriptor(fd int) []byte {
	if fd < 0 {
		return nil
	}
	return unix.UnixRights(fd)
}

func unpackDescriptor(control []byte) *os.File {
	messages, _ := unix.ParseSocketControlMessage(control)
	for _, message := range messages {
		if fds, _ := unix.ParseUnixRights(&message); len(fds) > 0 {
			return os.NewFile(uintptr(fds[0]), "leased descriptor")
		}
	}
	return nil
}
