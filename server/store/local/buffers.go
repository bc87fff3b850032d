package local

import (
	"sync"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/internal/offheap"
)

const (
	// Go puts allocations of these sizes on page boundaries, as direct I/O needs.
	smallBuffer = 32 << 10
	largeBuffer = 1 << 20

	// A huge buffer lies on huge pages, so that the disk takes it in one request, at twice the rate of ordinary
	// ones. There are enough for a log and a snapshot, and those for the log are kept.
	hugeBuffer      = 4 << 20
	hugeBuffers     = 6
	keptHugeBuffers = 3
)

var huge struct {
	mu    sync.Mutex
	count int
	free  []*[]byte
}

// emptyBuffer gives a huge buffer for a large one if it can.
func emptyBuffer(capacity int) *[]byte {
	var buffer *[]byte
	if capacity == largeBuffer {
		buffer = takeHuge()
	}
	if buffer == nil {
		buffer = bufpool.Get(capacity)
	}
	*buffer = (*buffer)[:0]
	return buffer
}

func takeHuge() (buffer *[]byte) {
	huge.mu.Lock()
	defer huge.mu.Unlock()
	if n := len(huge.free); n > 0 {
		buffer, huge.free = huge.free[n-1], huge.free[:n-1]
	} else if huge.count < hugeBuffers {
		if memory, err := offheap.Allocate(hugeBuffer); err == nil {
			buffer, huge.count = &memory, huge.count+1
		}
	}
	return buffer
}

func recycle(buffer *[]byte) {
	if buffer == nil || cap(*buffer) != hugeBuffer {
		bufpool.Put(buffer)
		return
	}
	huge.mu.Lock()
	defer huge.mu.Unlock()
	if len(huge.free) < keptHugeBuffers {
		huge.free = append(huge.free, buffer)
		return
	}
	offheap.Free((*buffer)[:hugeBuffer])
	huge.count--
}
