// Package vfs is the little of a file system that the local store uses, so that tests can crash and fail it.
package vfs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	"github.com/gofrs/flock"
)

// BlockSize is the unit that a crash can tear.
const BlockSize = 4096

// FS is a file system. What it creates is private to the user.
type FS interface {
	Create(path string) (File, error)
	Open(path string, writable bool) (File, error)
	MkdirAll(path string) error
	Rename(from, to string) error
	RemoveAll(path string) error
	// List returns the names in a directory, sorted.
	List(dir string) ([]string, error)
	Size(path string) (int64, error)
	SyncDir(dir string) error
	// Lock takes an exclusive lock that ends with the process, or fails with fs.ErrExist.
	Lock(path string) (io.Closer, error)
}

// File is an open file, for one goroutine at a time.
type File interface {
	io.ReaderAt
	io.WriterAt
	Truncate(size int64) error
	Sync() error
	Close() error
}

// OS is the machine's file system.
type OS struct{}

func (OS) Create(path string) (File, error) { return open(path, os.O_RDWR|os.O_CREATE|os.O_EXCL) }

func (OS) Open(path string, writable bool) (File, error) {
	if writable {
		return open(path, os.O_RDWR)
	}
	return open(path, os.O_RDONLY)
}

func open(path string, flag int) (File, error) {
	file, err := os.OpenFile(path, flag, 0o600)
	if err != nil {
		return nil, err
	}
	return wrap(file), nil
}

func (OS) MkdirAll(path string) error   { return os.MkdirAll(path, 0o700) }
func (OS) Rename(from, to string) error { return os.Rename(from, to) }
func (OS) RemoveAll(path string) error  { return os.RemoveAll(path) }

func (OS) List(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, err
}

func (OS) Size(path string) (int64, error) {
	info, err := os.Stat(path)
	if err != nil {
		return 0, err
	}
	return info.Size(), nil
}

func (OS) SyncDir(dir string) error {
	file, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}

func (OS) Lock(path string) (io.Closer, error) {
	lock := flock.New(path)
	locked, err := lock.TryLock()
	if err == nil && !locked {
		err = fs.ErrExist
	}
	if errors.Is(err, syscall.ENOLCK) || errors.Is(err, errors.ErrUnsupported) {
		err = fmt.Errorf("cannot lock %s, because its file system has no working locks (%w), and two servers in one "+
			"folder would damage it; use a folder on another file system, or have this one mounted with locks "+
			"(NFS version 4 or a lock daemon; on Lustre, the option flock)", path, err)
	}
	return lock, err
}
