// Package bufpool recycles byte buffers without clearing them. The pools that grpc-go exports clear every
// buffer, which costs a pass over each byte that a step moves.
package bufpool

import (
	"math/bits"
	"sync"
)

// classes[k] holds buffers of 1<<k bytes. Larger ones are left to the collector.
var classes [23]sync.Pool

// Get returns a buffer of the given length with arbitrary contents.
func Get(length int) *[]byte {
	class := bits.Len(uint(max(length, 1) - 1))
	if class >= len(classes) {
		return new(make([]byte, length))
	}
	if buffer, ok := classes[class].Get().(*[]byte); ok {
		*buffer = (*buffer)[:length]
		return buffer
	}
	return new(make([]byte, length, 1<<class))
}

// Put takes back a buffer from Get, or nil.
func Put(buffer *[]byte) {
	if buffer == nil {
		return
	}
	if class := bits.Len(uint(cap(*buffer) - 1)); class < len(classes) {
		classes[class].Put(buffer)
	}
}

// Pool is Get and Put as a grpc-go buffer pool.
type Pool struct{}

// Get calls the package's Get.
func (Pool) Get(length int) *[]byte { return Get(length) }

// Put calls the package's Put.
func (Pool) Put(buffer *[]byte) { Put(buffer) }
