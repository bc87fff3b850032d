//go:build !linux

// Package offheap allocates large buffers. Off Linux they are on the Go heap after all.
package offheap

func Allocate(size int64) ([]byte, error) { return make([]byte, size), nil }

func Free([]byte) {}

func Mapped() int64 { return 0 }

func UseSmallPages([]byte) {}
