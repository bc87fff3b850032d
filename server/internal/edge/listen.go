package edge

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"runtime"
	"strings"
	"syscall"
)

// Listen listens on HOST:PORT, or on unix:PATH. A Unix socket is private to the user, and replaces one that a
// dead server left behind.
func Listen(address string) (net.Listener, error) {
	path, isUnix := strings.CutPrefix(address, "unix:")
	if !isUnix {
		return net.Listen("tcp", address)
	}
	path = strings.TrimPrefix(path, "//")
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		if conn, err := net.Dial("unix", path); err == nil {
			_ = conn.Close() // Its server is alive, which Listen will report.
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path) // If it stays, Listen will say so.
		}
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// AdmitUsers opens a Unix socket's file to other users if some are allowed, and the server can tell who they are.
func (e *Edge) AdmitUsers(listener net.Listener) error {
	address := listener.Addr()
	if address.Network() != "unix" || e.users == nil || len(e.config.AllowUsers) == 0 || runtime.GOOS != "linux" {
		return nil
	}
	return os.Chmod(address.String(), 0o666)
}
