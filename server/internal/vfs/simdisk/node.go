package simdisk

import (
	"io"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/optstate/optstate/server/internal/vfs"
)

const blockSize = vfs.BlockSize

// node is a directory if entries is set, and otherwise a file.
type node struct {
	entries, synced map[string]*node
	pending         []change

	cached, durable []byte
	dirty           map[int]bool
}

// change is one atomic change to a directory. Either name may be empty.
type change struct {
	from, to string
	node     *node
}

func (c change) applyTo(entries map[string]*node) {
	delete(entries, c.from)
	if c.to != "" {
		entries[c.to] = c.node
	}
}

func newDir() *node { return &node{entries: map[string]*node{}, synced: map[string]*node{}} }

func (n *node) change(c change) {
	c.applyTo(n.entries)
	n.pending = append(n.pending, c)
}

func (n *node) names() []string { return slices.Sorted(maps.Keys(n.entries)) }

func (n *node) removeAll(name string) {
	if child := n.entries[name]; child != nil {
		for _, inner := range child.names() {
			child.removeAll(inner)
		}
		n.change(change{from: name})
	}
}

func (n *node) walk(path string, visit func(string, *node)) {
	if n.entries == nil {
		visit(path, n)
	}
	for name, child := range n.entries {
		child.walk(filepath.Join(path, name), visit)
	}
}

func (n *node) clone() *node {
	if n.entries == nil {
		return &node{cached: slices.Clone(n.cached), durable: slices.Clone(n.cached), dirty: map[int]bool{}}
	}
	dir := newDir()
	for name, child := range n.entries {
		dir.entries[name] = child.clone()
	}
	dir.synced = maps.Clone(dir.entries)
	return dir
}

func (n *node) losePower(random *rand.Rand) {
	if n.entries == nil {
		if random.IntN(2) == 0 {
			n.durable = resize(n.durable, len(n.cached))
		}
		n.writeBack(random)
		n.cached = slices.Clone(n.durable)
		return
	}
	for _, c := range n.pending {
		if random.IntN(2) == 0 {
			c.applyTo(n.synced)
		}
	}
	n.entries, n.pending = maps.Clone(n.synced), nil
	for _, name := range n.names() {
		n.entries[name].losePower(random)
	}
}

// writeBack makes the dirty blocks clean. With random, each may instead be lost or garbled.
func (n *node) writeBack(random *rand.Rand) {
	lucky := random == nil || random.IntN(3) == 0
	for _, index := range slices.Sorted(maps.Keys(n.dirty)) {
		start := index * blockSize
		end := min(start+blockSize, len(n.durable), len(n.cached))
		switch {
		case start >= end:
		case lucky || random.IntN(2) == 0:
			copy(n.durable[start:end], n.cached[start:end])
		case random.IntN(2) == 0:
			copy(n.durable[start:end], n.cached[start:end])
			for i := start + random.IntN(end-start); i < end; i += 1 + random.IntN(64) {
				n.durable[i] = byte(random.Uint32())
			}
		}
	}
	clear(n.dirty)
}

func resize(data []byte, size int) []byte {
	return append(data[:min(size, len(data))], make([]byte, max(0, size-len(data)))...)
}

type file struct {
	disk *Disk
	path string
	node *node
}

func (f *file) ReadAt(p []byte, offset int64) (n int, err error) {
	err = f.disk.do("read", f.path, false, func(error) error {
		n = copy(p, f.node.cached[min(int(offset), len(f.node.cached)):])
		if n < len(p) {
			return io.EOF
		}
		return nil
	})
	return n, err
}

func (f *file) WriteAt(p []byte, offset int64) (n int, err error) {
	d := f.disk
	err = d.do("write", f.path, true, func(failure error) error {
		blocks := (len(p) + blockSize - 1) / blockSize
		if failure == syscall.ENOSPC { //nolint:errorlint // It is never wrapped here.
			p = p[:d.random.IntN(max(blocks, 1))*blockSize]
		} else if failure != nil {
			p = p[:min(len(p), d.random.IntN(blocks+1)*blockSize)]
		}
		if d.Capacity > 0 {
			if room := int64(len(f.node.cached)) + max(0, d.Capacity-d.used()) - offset; room < int64(len(p)) {
				p, failure = p[:max(0, room)&^(blockSize-1)], syscall.ENOSPC
			}
		}
		n = len(p)
		if n > 0 {
			f.node.cached = resize(f.node.cached, max(len(f.node.cached), int(offset)+n))
			copy(f.node.cached[offset:], p)
			for index := int(offset) / blockSize; index*blockSize < int(offset)+n; index++ {
				f.node.dirty[index] = true
			}
		}
		return failure
	})
	return n, err
}

func (f *file) Truncate(size int64) error {
	return f.disk.do("truncate", f.path, true, func(failure error) error {
		if failure == nil {
			f.node.cached = resize(f.node.cached, int(size))
		}
		return failure
	})
}

func (f *file) Sync() error {
	return f.disk.sync(f.path, func(failure error) error {
		f.node.durable = resize(f.node.durable, len(f.node.cached))
		if failure == nil {
			f.node.writeBack(nil)
		} else {
			f.node.writeBack(f.disk.random)
		}
		return failure
	})
}

func (f *file) Close() error { return nil }
