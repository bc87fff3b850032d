package client

import (
	"sync"

	"github.com/zeebo/xxh3"
)

// checksum is how a caller's writes to the session's own arrays are noticed. It covers the beginning of an array,
// so that each block is hashed as it arrives.
type checksum struct {
	sum   uint64
	bytes int
}

const checksumBlock = 8 << 10

// extend goes on to the last whole block of what is filled, or to the end of an array that is full. latest, which
// may be nil, is a copy of the last bytes filled that is in the cache.
func (c checksum) extend(array []byte, filled int, latest []byte) checksum {
	for c.bytes < filled && (c.bytes+checksumBlock <= filled || filled == len(array)) {
		block := array[c.bytes:min(c.bytes+checksumBlock, filled)]
		if at := c.bytes - (filled - len(latest)); at >= 0 {
			block = latest[at:][:len(block)]
		}
		c = checksum{sum: 31*c.sum + xxh3.Hash(block), bytes: c.bytes + len(block)}
	}
	return c
}

func checksumOf(array []byte) checksum { return checksum{}.extend(array, len(array), nil) }

// editCheck refuses to drop, or to guess the meaning of, what the caller wrote to the session's own slices.
type editCheck struct {
	arrays []checkedArray
	bytes  int
	once   sync.Once
	err    error
}

type checkedArray struct {
	tensor string
	values []byte
	want   checksum
}

func (c *editCheck) add(e *entry) {
	for i := range velocitySlot {
		if b := &e.slots[i]; len(b.live) > 0 {
			c.arrays, c.bytes = append(c.arrays, checkedArray{e.name, b.live, b.liveSum}), c.bytes+len(b.live)
		}
	}
}

// begin checks a small model at once, and a large one while its step is on the way, all but its last message.
func (c *editCheck) begin() error {
	if c.bytes <= inlineBytes {
		return c.result()
	}
	go c.once.Do(c.run)
	return nil
}

func (c *editCheck) result() error {
	c.once.Do(c.run)
	return c.err
}

func (c *editCheck) run() {
	for _, array := range c.arrays {
		if checksumOf(array.values) != array.want {
			c.err = invalid("tensor %q was changed in place; send the change with WithParameters, "+
				"or undo it with Refresh", array.tensor)
			return
		}
	}
}
