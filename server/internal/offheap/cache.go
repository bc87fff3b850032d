package offheap

import (
	"sync"
	"time"
)

// cacheLife is how long the buffers wait after the last that was kept.
const cacheLife = 10 * time.Second

// Cache keeps freed buffers for a while. Touching fresh memory costs more than a copy into it, and under a
// hypervisor that takes free pages back, ten times more. The zero Cache keeps nothing.
type Cache struct {
	// Limit is the most bytes that are kept.
	Limit int64

	mu     sync.Mutex
	bytes  int64
	free   map[int64][][]byte
	expiry *time.Timer
}

// Take returns a kept buffer of this size with arbitrary contents, or nil.
func (c *Cache) Take(size int64) []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	kept := c.free[size]
	if len(kept) == 0 {
		return nil
	}
	data := kept[len(kept)-1]
	kept[len(kept)-1], c.free[size], c.bytes = nil, kept[:len(kept)-1], c.bytes-size
	return data
}

// Put keeps or frees a buffer that came from Allocate.
func (c *Cache) Put(data []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	size := int64(len(data))
	if size == 0 || c.bytes+size > c.Limit {
		Free(data)
		return
	}
	if c.free == nil {
		c.free, c.expiry = map[int64][][]byte{}, time.AfterFunc(cacheLife, c.Trim)
	}
	c.expiry.Reset(cacheLife)
	c.free[size], c.bytes = append(c.free[size], data), c.bytes+size
}

// Bytes returns how much is kept.
func (c *Cache) Bytes() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.bytes
}

// Trim frees all that is kept.
func (c *Cache) Trim() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.free == nil {
		return
	}
	c.expiry.Stop()
	for _, kept := range c.free {
		for _, data := range kept {
			Free(data)
		}
	}
	c.free, c.bytes = nil, 0
}
