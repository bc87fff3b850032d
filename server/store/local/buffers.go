package local

import (
	"sync"
	"unsafe"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/internal/offheap"
)

const (
	// Go puts allocations of these sizes on page boundaries, as direct I/O needs.
	smallBuffer = 32 << 10
	largeBuffer = 1 << 20
	hugeBuffers = 8
)

// huge holds a few large buffers on huge pages, which the disk moves a third faster. They are never freed.
var huge struct {
	once   sync.Once
	memory []byte
	mu     sync.Mutex
	free   []*[]byte
}

func emptyBuffer(capacity int) *[]byte {
	if capacity == largeBuffer {
		huge.once.Do(func() {
			huge.memory, _ = offheap.Allocate(hugeBuffers * largeBuffer) // Without it, ordinary buffers serve.
			for start := len(huge.memory) - largeBuffer; start >= 0; start -= largeBuffer {
				huge.free = append(huge.free, new(huge.memory[start:start:start+largeBuffer]))
			}
		})
		huge.mu.Lock()
		defer huge.mu.Unlock()
		if n := len(huge.free); n > 0 {
			buffer := huge.free[n-1]
			huge.free = huge.free[:n-1]
			return buffer
		}
	}
	buffer := bufpool.Get(capacity)
	*buffer = (*buffer)[:0]
	return buffer
}

func recycle(buffer *[]byte) {
	address := func(bytes []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(bytes))) }
	if buffer == nil || cap(*buffer) != largeBuffer || address(*buffer)-address(huge.memory) >= uintptr(len(huge.memory)) {
		bufpool.Put(buffer)
		return
	}
	huge.mu.Lock()
	defer huge.mu.Unlock()
	*buffer = (*buffer)[:0]
	huge.free = append(huge.free, buffer)
}
