package vfs

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// directBytes is the size from which a transfer goes around the page cache, which then costs more to fill
// than the disk takes.
const directBytes = 128 << 10

type linuxFile struct {
	*os.File
	direct bool
}

func wrap(file *os.File) File { return &linuxFile{File: file} }

func (f *linuxFile) ReadAt(p []byte, offset int64) (int, error) {
	f.prepare(p, offset)
	return f.File.ReadAt(p, offset)
}

func (f *linuxFile) WriteAt(p []byte, offset int64) (int, error) {
	f.prepare(p, offset)
	return f.File.WriteAt(p, offset)
}

// prepare turns O_DIRECT on for a large aligned transfer and off for any other. A file system that lacks it
// refuses the flag, and the transfer goes through the cache.
func (f *linuxFile) prepare(p []byte, offset int64) {
	address := int64(uintptr(unsafe.Pointer(unsafe.SliceData(p))))
	direct := len(p) >= directBytes && (address|offset|int64(len(p)))%BlockSize == 0
	if direct == f.direct {
		return
	}
	flags := 0
	if direct {
		flags = unix.O_DIRECT
	}
	if _, err := unix.FcntlInt(f.Fd(), unix.F_SETFL, flags); err == nil {
		f.direct = direct
	}
}

// Sync leaves out timestamps, so that overwriting blocks needs no journal commit.
func (f *linuxFile) Sync() error {
	if err := unix.Fdatasync(int(f.Fd())); err != nil {
		return &os.PathError{Op: "sync", Path: f.Name(), Err: err}
	}
	return nil
}
