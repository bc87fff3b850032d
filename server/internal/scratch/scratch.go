// Package scratch holds bytes that need not survive a restart: in memory up to a budget, and beyond it in
// files that have no name.
package scratch

import (
	"os"
	"slices"
	"sync"
	"time"

	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/server/internal/offheap"
)

const (
	// fileBytes is how much one file takes before another is begun. A file goes when all its buffers have.
	fileBytes = 64 << 20
	// keepFree is how long unused memory waits to be used again, which is much cheaper than mapping more.
	keepFree = 10 * time.Second
)

// Space hands out buffers.
type Space struct {
	dir    string
	budget int64

	mu      sync.Mutex
	held    int64
	free    [][]byte
	release *time.Timer
	file    *sharedFile
}

type sharedFile struct {
	*os.File
	size    int64
	buffers int
}

// New returns a space with files in dir, or in the system's temporary directory if that is empty.
func New(dir string, memoryBudget int64) *Space { return &Space{dir: dir, budget: memoryBudget} }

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
	if i := slices.IndexFunc(s.free, func(memory []byte) bool { return int64(len(memory)) == size }); i >= 0 {
		b := &Buffer{space: s, memory: s.free[i]}
		s.free = slices.Delete(s.free, i, i+1)
		return b, nil
	}
	if s.held+size > s.budget {
		s.dropFree()
	}
	if s.held+size > s.budget {
		return s.onDisk(size)
	}
	memory, err := offheap.Allocate(size)
	if err != nil {
		return nil, err
	}
	s.held += size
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

func (s *Space) dropFree() {
	for _, memory := range s.free {
		offheap.Free(memory)
		s.held -= int64(len(memory))
	}
	s.free = nil
}

// Trim gives back the memory that no buffer uses.
func (s *Space) Trim() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dropFree()
}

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
		if s.free = append(s.free, b.memory); s.release == nil {
			s.release = time.AfterFunc(keepFree, s.Trim)
		}
		s.release.Reset(keepFree)
		return nil
	}
	if b.file.buffers--; b.file.buffers > 0 {
		return nil
	}
	if s.file == b.file {
		s.file = nil
	}
	return b.file.Close()
}
