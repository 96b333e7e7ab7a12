package lease

import (
	"context"
	"errors"
	"io"
	"os"
	"runtime"
	"testing"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func offer(t *testing.T, greet func(*Lease) error) *Offer {
	o, err := NewOffer(greet)
	require.NoError(t, err)
	t.Cleanup(func() { o.Withdraw() })
	return o
}

func take(t *testing.T, o *Offer) *Lease {
	l, err := Take(t.Context(), o.ID)
	require.NoError(t, err)
	return l
}

func silent(*Lease) error { return nil }

func TestADescriptorComesWithTheLease(t *testing.T) {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	defer writer.Close()
	fd := int(writer.Fd())
	l := take(t, offer(t, func(l *Lease) error { return l.Send(1<<40, fd) }))
	defer l.Close()
	assert.True(t, l.Local())

	number, file, err := l.Receive(t.Context())
	require.NoError(t, err)
	defer file.Close()
	assert.Equal(t, 1<<40, number)
	_, err = file.WriteString("same")
	require.NoError(t, err)
	got, err := io.ReadAll(io.LimitReader(reader, 4))
	require.NoError(t, err)
	assert.Equal(t, "same", string(got))

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, _, err = l.Receive(ctx)
	assert.ErrorIs(t, err, context.Canceled)
}

func TestAnOfferEndsWithItsLastLease(t *testing.T) {
	for range 100 {
		o := offer(t, silent)
		first, second := take(t, o), take(t, o)
		require.NoError(t, first.Close())
		require.True(t, o.Withdraw())
		_, err := Take(t.Context(), o.ID)
		require.ErrorIs(t, err, ErrGone)

		require.NoError(t, second.Close())
		require.False(t, o.Withdraw(), "the end of a lease is known at once")
		<-o.Ended()
	}
}

func TestTheCollectorEndsNoLease(t *testing.T) {
	o := offer(t, silent)
	forgotten := weak.Make(take(t, o))
	runtime.GC()
	require.NotNil(t, forgotten.Value())
	assert.True(t, o.Withdraw())
	assert.NoError(t, forgotten.Value().Close())
}

func TestAFailedGreetingEndsTheLease(t *testing.T) {
	l := take(t, offer(t, func(*Lease) error { return errors.New("no") }))
	defer l.Close()
	_, _, err := l.Receive(t.Context())
	assert.ErrorIs(t, err, ErrGone)
}

func TestOnlyTheSameUserGetsALease(t *testing.T) {
	o := offer(t, silent)
	require.NoError(t, take(t, o).Close())
	if os.Geteuid() != 0 {
		return // nobody else can become another user
	}
	errs := make(chan error)
	go func() {
		// The raw call changes one thread, which ends with this goroutine since it is never unlocked.
		runtime.LockOSThread()
		const unchanged, nobody = ^uintptr(0), 65534
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, nobody, unchanged); errno != 0 {
			errs <- errno
			errs <- errno
			return
		}
		_, err := Take(t.Context(), o.ID)
		errs <- err
		conn, err := dial(t.Context(), o.ID.address())
		if err == nil {
			defer conn.Close()
			_, _, err = (&Lease{conn: conn}).Receive(t.Context())
		}
		errs <- err
	}()
	assert.ErrorContains(t, <-errs, "runs as user 0", "the taker checks")
	assert.ErrorIs(t, <-errs, ErrGone, "and so does the giver")
}
