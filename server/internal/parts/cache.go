package parts

import (
	"slices"
	"sync"
	"time"

	"github.com/optstate/optstate/server/internal/offheap"
)

const (
	// alignment is what direct reads and writes need.
	alignment = 4096
	// bufferBytes holds a block wherever it begins.
	bufferBytes = blockBytes + 2*alignment
	keptBuffers = 4
	// smallExtent is the most that is read into ordinary memory, which costs less than a huge page.
	smallExtent = 512 << 10

	// cachedExtents is shared by all sessions, and bounds what readers hold beyond one extent each.
	cachedExtents = 16
	cacheLife     = 2 * time.Second
)

func alignDown(offset int64) int64 { return offset &^ (alignment - 1) }
func alignUp(offset int64) int64   { return alignDown(offset + alignment - 1) }

var spareBuffers = make(chan []byte, keptBuffers)

// takeBuffer returns bufferBytes that begin on a huge page, which the disk takes in one request.
func takeBuffer() ([]byte, error) {
	select {
	case buffer := <-spareBuffers:
		return buffer, nil
	default:
	}
	// Linux aligns a mapping to huge pages only if its length is a multiple of their size.
	buffer, err := offheap.Allocate(blockBytes + 2<<20)
	if err != nil {
		return nil, err
	}
	offheap.UseSmallPages(buffer[blockBytes:])
	return buffer[:bufferBytes], nil
}

// returnBuffer ignores what is not from takeBuffer.
func returnBuffer(buffer []byte) {
	if cap(buffer) < bufferBytes {
		return
	}
	select {
	case spareBuffers <- buffer[:bufferBytes]:
	default:
		offheap.Free(buffer[:cap(buffer)])
	}
}

// cached is an extent in memory. Its result may be read once ready is closed.
type cached struct {
	extent *extent
	ready  chan struct{}
	fetched
	err error

	// The cache's lock guards the rest.
	buffer []byte
	users  int
	// awaited says that it was fetched ahead, and has not been used yet.
	awaited bool
}

// extentCache lets a block that is read piece by piece be fetched and checked once.
type extentCache struct {
	mu sync.Mutex
	// entries has the least recently used first.
	entries []*cached
	expiry  *time.Timer
}

var cache extentCache

// acquire returns an entry, which must be released.
func (c *extentCache) acquire(v *Values, e *extent) *cached {
	c.mu.Lock()
	defer c.mu.Unlock()
	entry := c.find(e)
	if entry == nil {
		entry = c.start(v, e)
	}
	c.entries = append(slices.DeleteFunc(c.entries, func(other *cached) bool { return other == entry }), entry)
	entry.users++
	entry.awaited = false
	return entry
}

// prefetch leaves half of the cache to what is in use.
func (c *extentCache) prefetch(v *Values, e *extent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	awaited := 0
	for _, entry := range c.entries {
		if entry.awaited {
			awaited++
		}
	}
	if awaited < cachedExtents/2 && c.find(e) == nil {
		c.start(v, e).awaited = true
	}
}

// pass gives up an extent that a run of reads has left behind, so that the run needs few buffers.
func (c *extentCache) pass(e *extent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if entry := c.find(e); entry != nil && entry.users == 0 {
		c.remove(entry)
	}
}

func (c *extentCache) remove(entry *cached) {
	c.entries = slices.DeleteFunc(c.entries, func(other *cached) bool { return other == entry })
	returnBuffer(entry.buffer)
}

func (c *extentCache) find(e *extent) *cached {
	for _, entry := range c.entries {
		if entry.extent == e {
			return entry
		}
	}
	return nil
}

// start needs the lock.
func (c *extentCache) start(v *Values, e *extent) *cached {
	c.trim(cachedExtents - 1)
	entry := &cached{extent: e, ready: make(chan struct{}), users: 1}
	c.entries = append(c.entries, entry)
	if size := e.bytes.length() + 2*alignment; size <= smallExtent {
		entry.buffer = make([]byte, size)
	} else {
		entry.buffer, entry.err = takeBuffer()
	}
	v.Retain()
	go func() {
		if entry.err == nil {
			entry.fetched, entry.err = v.fetch(e, entry.buffer)
		}
		v.Release()
		c.release(entry)
		close(entry.ready)
	}()
	return entry
}

// release may be called with nil. It forgets a failure, so that the next read tries again.
func (c *extentCache) release(entry *cached) {
	if entry == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	entry.users--
	if entry.users == 0 && (entry.err != nil || entry.damage != nil) {
		c.remove(entry)
	}
	if c.expiry == nil {
		c.expiry = time.AfterFunc(cacheLife, c.empty)
	}
	c.expiry.Reset(cacheLife)
}

func (c *extentCache) empty() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.trim(0)
}

// trim needs the lock.
func (c *extentCache) trim(limit int) {
	excess := len(c.entries) - limit
	c.entries = slices.DeleteFunc(c.entries, func(entry *cached) bool {
		if excess <= 0 || entry.users > 0 {
			return false
		}
		excess--
		returnBuffer(entry.buffer)
		return true
	})
}
