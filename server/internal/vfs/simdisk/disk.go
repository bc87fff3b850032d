// Package simdisk is a file system in memory that can be crashed, failed and filled, for tests.
//
// It promises no more than POSIX does. When the power goes, each block written since its file's last sync is
// old, new or garbage, and each change to a directory since its last sync is kept or lost by itself. A sync that
// fails may forget what it was to write, so that the next succeeds without writing it, as on Linux.
package simdisk

import (
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/optstate/optstate/server/internal/vfs"
)

// Fault is what happens at an operation.
type Fault int

const (
	// Halt stops the process: that operation and all later ones fail, until Restart.
	Halt Fault = iota + 1
	// IOError fails that operation alone, perhaps after part of it.
	IOError
	// NoSpace is IOError with ENOSPC.
	NoSpace
)

// Disk is a vfs.FS. Its exported fields may be set while nothing uses it.
type Disk struct {
	// Capacity, if set, bounds the bytes in all files.
	Capacity int64
	// SkipSync is a call site, as in SyncSites, whose syncs do nothing.
	SkipSync string
	// SyncSites collects the places in the source that have synced.
	SyncSites map[string]bool
	// Hook, if set, is called before each write, sync and rename, with no lock held.
	Hook func(operation, path string)

	mu        sync.Mutex
	random    *rand.Rand
	root      *node
	changes   int
	countdown int
	fault     Fault
	halted    bool
}

func New(seed uint64) *Disk {
	return &Disk{SyncSites: map[string]bool{}, random: rand.New(rand.NewPCG(seed, 0)), root: newDir()}
}

// Plan puts a fault at the nth change from now, counting from 1, in place of any other.
func (d *Disk) Plan(n int, fault Fault) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.countdown, d.fault = n, fault
}

// Changes counts the operations so far that could be failed: all that write or sync.
func (d *Disk) Changes() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.changes
}

// Pending reports whether a planned fault is still to come.
func (d *Disk) Pending() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.countdown > 0
}

// Halted reports whether the process has been stopped.
func (d *Disk) Halted() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.halted
}

// Halt stops the process now.
func (d *Disk) Halt() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.halted = true
}

// Restart lets a new process run, on what the cache holds or, after a power loss, on what the disk does.
func (d *Disk) Restart(powerLoss bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.halted = false
	if powerLoss {
		d.root.losePower(d.random)
	}
}

// Clone returns a disk with the same contents, all durable.
func (d *Disk) Clone() *Disk {
	d.mu.Lock()
	defer d.mu.Unlock()
	clone := New(d.random.Uint64())
	clone.root = d.root.clone()
	return clone
}

// Files returns every file's contents by path. They may be changed while nothing uses the disk.
func (d *Disk) Files() map[string][]byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	files := map[string][]byte{}
	d.root.walk("/", func(path string, file *node) { files[path] = file.cached })
	return files
}

// Used returns the bytes in all files.
func (d *Disk) Used() int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.used()
}

func (d *Disk) used() (bytes int64) {
	d.root.walk("/", func(_ string, file *node) { bytes += int64(len(file.cached)) })
	return bytes
}

// do runs an operation under the lock. One that changes the disk is told if it is to fail.
func (d *Disk) do(operation, path string, changes bool, run func(failure error) error) error {
	if d.Hook != nil && changes {
		d.Hook(operation, path)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	var err error
	if changes && !d.halted {
		d.changes++
		d.countdown--
		if d.countdown == 0 {
			d.halted, err = d.fault == Halt, map[Fault]error{IOError: syscall.EIO, NoSpace: syscall.ENOSPC}[d.fault]
		}
	}
	if d.halted {
		err = syscall.EIO
	} else {
		err = run(err)
	}
	if err == nil || err == io.EOF { //nolint:errorlint // Only a bare EOF may pass as one.
		return err
	}
	return &fs.PathError{Op: operation, Path: path, Err: err}
}

// at is do for an operation on a directory entry, which fails without effect.
func (d *Disk) at(operation, path string, changes bool, run func(dir *node, name string) error) error {
	return d.do(operation, path, changes, func(failure error) error {
		dir := d.find(filepath.Dir(path))
		if failure == nil && dir == nil {
			return fs.ErrNotExist
		} else if failure == nil {
			return run(dir, filepath.Base(path))
		}
		return failure
	})
}

func (d *Disk) find(path string) *node {
	found := d.root
	for name := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' }) {
		found = found.entries[name]
		if found == nil {
			return nil
		}
	}
	return found
}

func (d *Disk) Create(path string) (vfs.File, error) {
	created := &node{dirty: map[int]bool{}}
	return &file{d, path, created}, d.at("create", path, true, func(dir *node, name string) error {
		if dir.entries[name] != nil {
			return fs.ErrExist
		}
		dir.change(change{to: name, node: created})
		return nil
	})
}

func (d *Disk) Open(path string, _ bool) (vfs.File, error) {
	opened := &file{disk: d, path: path}
	if err := d.at("open", path, false, func(dir *node, name string) error {
		opened.node = dir.entries[name]
		if opened.node == nil {
			return fs.ErrNotExist
		}
		return nil
	}); err != nil {
		return nil, err
	}
	return opened, nil
}

func (d *Disk) MkdirAll(path string) error {
	return d.do("mkdir", path, true, func(failure error) error {
		dir := d.root
		for name := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' }) {
			if dir.entries[name] == nil && failure != nil {
				return failure
			} else if dir.entries[name] == nil {
				dir.change(change{to: name, node: newDir()})
			}
			dir = dir.entries[name]
		}
		return nil
	})
}

func (d *Disk) Rename(from, to string) error {
	return d.at("rename", from, true, func(dir *node, name string) error {
		moved, target := dir.entries[name], d.find(filepath.Dir(to))
		switch replaced := d.find(to); {
		case moved == nil || target == nil:
			return fs.ErrNotExist
		case replaced != nil && replaced.entries != nil:
			return fs.ErrExist
		case target == dir:
			dir.change(change{from: name, to: filepath.Base(to), node: moved})
		default:
			dir.change(change{from: name})
			target.change(change{to: filepath.Base(to), node: moved})
		}
		return nil
	})
}

func (d *Disk) RemoveAll(path string) error {
	return d.at("remove", path, true, func(dir *node, name string) error {
		dir.removeAll(name)
		return nil
	})
}

func (d *Disk) List(dir string) (names []string, err error) {
	err = d.do("list", dir, false, func(error) error {
		found := d.find(dir)
		if found == nil {
			return fs.ErrNotExist
		}
		names = slices.Sorted(maps.Keys(found.entries))
		return nil
	})
	return names, err
}

func (d *Disk) Size(path string) (size int64, err error) {
	err = d.at("stat", path, false, func(dir *node, name string) error {
		if dir.entries[name] == nil {
			return fs.ErrNotExist
		}
		size = int64(len(dir.entries[name].cached))
		return nil
	})
	return size, err
}

func (d *Disk) SyncDir(dir string) error {
	return d.sync(dir, func(failure error) error {
		found := d.find(dir)
		if found == nil {
			return fs.ErrNotExist
		} else if failure == nil {
			found.synced, found.pending = maps.Clone(found.entries), nil
		}
		return failure
	})
}

func (d *Disk) sync(path string, run func(failure error) error) error {
	_, source, line, _ := runtime.Caller(2)
	site := fmt.Sprintf("%s:%d", filepath.Base(source), line)
	return d.do("sync", path, true, func(failure error) error {
		d.SyncSites[site] = true
		if site == d.SkipSync {
			return failure
		}
		return run(failure)
	})
}

// Lock always succeeds: a test runs one process at a time.
func (d *Disk) Lock(string) (io.Closer, error) { return io.NopCloser(nil), nil }
