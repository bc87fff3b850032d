//go:build linux || darwin || freebsd

package edge

import "golang.org/x/sys/unix"

func freeBytes(dir string) (int64, error) {
	var disk unix.Statfs_t
	err := unix.Statfs(dir, &disk)
	return int64(disk.Bavail) * int64(disk.Bsize), err //nolint:unconvert // The types vary by system.
}
