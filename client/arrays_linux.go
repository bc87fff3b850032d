package client

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const hugePageBytes = 2 << 20

// newArray asks for huge pages, through which a model streams a quarter faster.
func newArray(size int) []byte {
	array := make([]byte, size)
	if size >= hugePageBytes {
		skip := -uintptr(unsafe.Pointer(&array[0])) % uintptr(os.Getpagesize())
		_ = unix.Madvise(array[skip:], unix.MADV_HUGEPAGE) // Only a hint.
	}
	return array
}
