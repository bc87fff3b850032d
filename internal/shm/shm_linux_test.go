package shm_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/optstate/optstate/internal/shm"
)

func TestARegionGoesOnlyToTheSameUser(t *testing.T) {
	region, socket, err := shm.Offer(4096)
	require.NoError(t, err)
	defer region.Close()

	if unix.Geteuid() == 0 { // Only root can act as someone else.
		received := make(chan int)
		go func() {
			runtime.LockOSThread() // The thread, with its changed user, ends with the goroutine.
			const unchanged, nobody = ^uintptr(0), 65534
			_, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, nobody, unchanged)
			fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
			if errno != 0 || err != nil || unix.Connect(fd, &unix.SockaddrUnix{Name: "@" + socket}) != nil {
				received <- -1
				return
			}
			defer unix.Close(fd) //nolint:errcheck // It is only read.
			_, control, _, _, _ := unix.Recvmsg(fd, make([]byte, 1), make([]byte, 64), 0)
			received <- control
		}()
		require.Zero(t, <-received, "another user connects, and is handed nothing")
	}

	mine, err := shm.Fetch(socket, 4096)
	require.NoError(t, err)
	defer mine.Close()
	mine.Bytes[4095] = 7
	require.EqualValues(t, 7, region.Bytes[4095])
}
