// Package scratch holds bytes that need not survive a restart: in memory up to a budget, and beyond it in
// files that have no name.
package scratch

import (
	"os"
	"sync"

	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/server/internal/offheap"
)

// fileBytes is how much one file takes before another is begun. A file goes when all its buffers have.
const fileBytes = 64 << 20

// Space hands out buffers.
type Space struct {
	dir    string
	budget int64

	mu    sync.Mutex
	inUse int64
	free  offheap.Cache
	file  *sharedFile
}

type sharedFile struct {
	*os.File
	size    int64
	buffers int
}

// New returns a space with files in dir, or in the system's temporary directory if that is empty.
func New(dir string, memoryBudget int64) *Space {
	return &Space{dir: dir, budget: memoryBudget, free: offheap.Cache{Limit: memoryBudget}}
}

// Buffer is a fixed number of bytes, which must be written before they are read.
type Buffer struct {
	space  *Space
	memory []byte
	file   *sharedFile
	start  int64
}

// Reserve returns a buffer in memory if the budget allows, and otherwise on disk.
func (s *Space) Reserve(size int64) (*Buffer, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	memory := s.free.Take(size)
	if memory == nil {
		if s.inUse+s.free.Bytes()+size > s.budget {
			s.free.Trim()
		}
		if s.inUse+size > s.budget {
			return s.onDisk(size)
		}
		var err error
		memory, err = offheap.Allocate(size)
		if err != nil {
			return nil, err
		}
	}
	s.inUse += size
	return &Buffer{space: s, memory: memory}, nil
}

// Spill copies data to disk.
func (s *Space) Spill(data []byte) (*Buffer, error) {
	s.mu.Lock()
	b, err := s.onDisk(int64(len(data)))
	s.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if _, err := b.WriteAt(data, 0); err != nil {
		_ = b.Close() // It holds nothing.
		return nil, err
	}
	return b, nil
}

func (s *Space) onDisk(size int64) (*Buffer, error) {
	if s.file == nil || s.file.size+size > fileBytes {
		file, err := os.CreateTemp(s.dir, ".scratch-")
		if err != nil {
			return nil, err
		}
		if err := os.Remove(file.Name()); err != nil {
			_ = file.Close() // It holds nothing.
			return nil, err
		}
		s.file = &sharedFile{File: file}
	}
	b := &Buffer{space: s, file: s.file, start: s.file.size}
	s.file.size += size
	s.file.buffers++
	return b, nil
}

// Trim gives back the memory that no buffer uses.
func (s *Space) Trim() { s.free.Trim() }

func (b *Buffer) WriteAt(p []byte, offset int64) (int, error) {
	if b.file != nil {
		return b.file.WriteAt(p, b.start+offset)
	}
	return kernel.CopyPastCache(b.memory[offset:], p), nil
}

func (b *Buffer) ReadAt(p []byte, offset int64) (int, error) {
	if b.file != nil {
		return b.file.ReadAt(p, b.start+offset)
	}
	return copy(p, b.memory[offset:]), nil
}

// Peek returns as many bytes as spare has, which it uses only if they are on disk.
func (b *Buffer) Peek(spare []byte, offset int64) ([]byte, error) {
	if b.file == nil {
		return b.memory[offset:][:len(spare)], nil
	}
	_, err := b.ReadAt(spare, offset)
	return spare, err
}

// Close must be called once.
func (b *Buffer) Close() error {
	s := b.space
	s.mu.Lock()
	defer s.mu.Unlock()
	if b.file == nil {
		s.inUse -= int64(len(b.memory))
		s.free.Put(b.memory)
		return nil
	}
	b.file.buffers--
	if b.file.buffers > 0 {
		return nil
	}
	if s.file == b.file {
		s.file = nil
	}
	return b.file.Close()
}
