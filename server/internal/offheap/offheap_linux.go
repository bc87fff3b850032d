// Package offheap allocates large buffers outside the Go heap. There they return to the system as soon as they
// are freed, get huge pages, and do not let the collector's garbage grow to the size of the model.
package offheap

import (
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/optstate/optstate/server/internal/fault"
)

const mappedBytes = 32 << 10

var mapped atomic.Int64

// Mapped returns the bytes that the process holds outside the heap, which no profile shows.
func Mapped() int64 { return mapped.Load() }

func Allocate(size int64) ([]byte, error) {
	if size < mappedBytes {
		return make([]byte, size), nil
	}
	data, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fault.Limit("the server cannot get %d bytes of memory: %v", size, err)
	}
	_ = unix.Madvise(data, unix.MADV_HUGEPAGE) // Only a hint.
	mapped.Add(size)
	return data, nil
}

// UseSmallPages keeps a touch of a part of an allocation from costing a huge page.
func UseSmallPages(data []byte) { _ = unix.Madvise(data, unix.MADV_NOHUGEPAGE) } // Only a hint.

// Free takes the very slice that Allocate returned. Any later use of it crashes the process.
func Free(data []byte) {
	if len(data) >= mappedBytes {
		_ = unix.Munmap(data) // It fails only for memory that Mmap did not return.
		mapped.Add(-int64(len(data)))
	}
}
