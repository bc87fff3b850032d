//go:build linux

package main

import (
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
)

const blockBytes = 4 << 10

// bareLog writes each gradient over the last, straight from huge pages, and never waits for the disk before the sync.
// A nil one does nothing.
type bareLog struct {
	file   int
	buffer []byte
	// size is that of the gradient, and piece that of a request to the disk.
	size, piece int
	writes      errgroup.Group
}

func newBareLog(path string, size, chunkBytes int) (*bareLog, error) {
	l := &bareLog{size: size, piece: max(chunkBytes, 1<<20)}
	if size > 16<<20 {
		l.piece = 4 << 20
	}
	l.buffer = tensor.Bytes(onHugePages(make([]float32, (size+l.piece)/4)))
	var err error
	l.file, err = unix.Open(path, unix.O_CREAT|unix.O_WRONLY|unix.O_DIRECT, 0o600)
	return l, err
}

// write must be given each piece's bytes in order.
func (l *bareLog) write(offset int, data []byte) {
	if l == nil {
		return
	}
	if end := offset + kernel.CopyPastCache(l.buffer[offset:], data); end%l.piece == 0 || end == l.size {
		start := offset / l.piece * l.piece
		l.writes.Go(func() error {
			_, err := unix.Pwrite(l.file, l.buffer[start:(end+blockBytes-1)&^(blockBytes-1)], int64(start))
			return err
		})
	}
}

func (l *bareLog) sync() error {
	if l == nil {
		return nil
	}
	if err := l.writes.Wait(); err != nil {
		return err
	}
	return unix.Fdatasync(l.file)
}
