package folder

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// holdSuffix makes the path of the socket for holds from that of the socket for gRPC.
const holdSuffix = ".hold"

// maxParentBytes keeps the path of a socket within the 104 bytes that every system allows.
const maxParentBytes = 55

// socketPath returns where this user reaches a directory's server, which stays the same when the server is started
// again. The socket is not in the directory itself, whose path may be too long, or its file system unfit, for one.
// Nor is it in TMPDIR unless /tmp cannot be used, since TMPDIR differs between the jobs of a cluster.
func socketPath(dir string) (string, error) {
	var errs []error
	for _, parent := range []string{"/tmp", os.TempDir(), "/dev/shm"} {
		if len(parent) > maxParentBytes || strings.Contains(parent, ",") { // Python's gRPC splits a path there.
			continue
		}
		sockets := filepath.Join(parent, "optstate-"+strconv.Itoa(os.Geteuid()))
		err := makePrivate(sockets)
		if err == nil {
			sum := sha256.Sum256([]byte(dir))
			return filepath.Join(sockets, fmt.Sprintf("%x", sum[:10])), nil
		}
		errs = append(errs, err)
	}
	return "", fmt.Errorf("there is no place for the server's socket; set TMPDIR to a folder of your own: %w", errs[0])
}

func makePrivate(dir string) error {
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	info, err := os.Lstat(dir)
	if err == nil && (!info.IsDir() || info.Mode().Perm() != 0o700 || !isMine(info)) {
		return fmt.Errorf("%s is not private to this user", dir)
	}
	return err
}

// listen takes the place of whatever is at a path. Closing the listener leaves the path, which may by then be
// another server's.
func listen(path string) (*net.UnixListener, fs.FileInfo, error) {
	if err := makePrivate(filepath.Dir(path)); err != nil {
		return nil, nil, err
	}
	_ = os.Remove(path) // If it stays, listening says so.
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, nil, err
	}
	listener.SetUnlinkOnClose(false)
	info, err := os.Lstat(path)
	return listener, info, err
}

// sweep removes the sockets that killed servers have left.
func sweep(sockets string) {
	entries, _ := os.ReadDir(sockets)
	for _, entry := range entries {
		path := filepath.Join(sockets, entry.Name())
		info, err := entry.Info()
		if err != nil || filepath.Ext(path) == holdSuffix || time.Since(info.ModTime()) < time.Minute {
			continue
		}
		conn, err := net.Dial("unix", path)
		if err == nil {
			_ = conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, fs.ErrNotExist) {
			_, _ = os.Remove(path), os.Remove(path+holdSuffix)
		}
	}
}
