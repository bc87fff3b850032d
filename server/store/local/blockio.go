package local

import (
	"errors"
	"io"
	"sync/atomic"

	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/server/internal/vfs"
)

const (
	blockSize = vfs.BlockSize
	// Early in a stream, eagerBytes are written at once if the disk is idle, which leaves less to wait for at
	// the end. Later, whole buffers gain more.
	eagerBytes = 384 << 10
	eagerLimit = 8 << 20
)

var zeros = make([]byte, largeBuffer)

func blockCeil(offset int64) int64 { return (offset + blockSize - 1) &^ (blockSize - 1) }

// blockWriter writes a stream of bytes in large aligned pieces, on a goroutine of its own once there is more
// than one, so that the disk works while the caller does.
type blockWriter struct {
	file vfs.File
	// start is the file offset of the buffer, and origin that of the stream.
	start, origin int64
	buffer        *[]byte

	queue  chan piece
	done   chan struct{}
	queued atomic.Int32
	failed atomic.Pointer[error]
}

type piece struct {
	offset int64
	buffer *[]byte
}

func newBlockWriter(file vfs.File, offset int64) *blockWriter {
	return &blockWriter{file: file, start: offset, origin: offset, buffer: emptyBuffer(smallBuffer)}
}

func (w *blockWriter) offset() int64 { return w.start + int64(len(*w.buffer)) }

// Write may report the failure of an earlier piece. The last byte written stays in the buffer until finish.
func (w *blockWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		if len(*w.buffer) == cap(*w.buffer) {
			w.makeRoom()
		}
		filled, room := len(*w.buffer), cap(*w.buffer)
		var n int
		if room > smallBuffer { // Only the disk will read it.
			n = kernel.CopyPastCache((*w.buffer)[filled:room], rest)
		} else {
			n = copy((*w.buffer)[filled:room], rest)
		}
		*w.buffer, rest = (*w.buffer)[:filled+n], rest[n:]
	}
	if len(*w.buffer) >= eagerBytes && w.start-w.origin < eagerLimit && w.queued.Load() == 0 {
		whole, next := (len(*w.buffer)-1)&^(blockSize-1), emptyBuffer(largeBuffer)
		*next, *w.buffer = append(*next, (*w.buffer)[whole:]...), (*w.buffer)[:whole]
		w.handOver()
		w.buffer = next
	}
	return len(p), w.err()
}

func (w *blockWriter) makeRoom() {
	if len(*w.buffer) > smallBuffer {
		w.handOver()
		w.buffer = emptyBuffer(largeBuffer) // Only now has an earlier one come back, so three are enough.
		return
	}
	small := w.buffer
	w.buffer = emptyBuffer(largeBuffer)
	*w.buffer = append(*w.buffer, *small...)
	recycle(small)
}

// handOver has the buffer written, which must then be replaced.
func (w *blockWriter) handOver() {
	if w.queue == nil {
		w.queue, w.done = make(chan piece, 1), make(chan struct{})
		go w.drain(w.queue)
	}
	full := piece{w.start, w.buffer}
	w.start += int64(len(*w.buffer))
	w.queued.Add(1)
	w.queue <- full
}

func (w *blockWriter) drain(queue <-chan piece) {
	defer close(w.done)
	for piece := range queue {
		if w.err() == nil {
			if _, err := w.file.WriteAt(*piece.buffer, piece.offset); err != nil {
				w.failed.Store(&err)
			}
		}
		recycle(piece.buffer)
		w.queued.Add(-1)
	}
}

func (w *blockWriter) err() error {
	if err := w.failed.Load(); err != nil {
		return *err
	}
	return nil
}

// wait lets the pieces that were handed to the goroutine finish. The file is the caller's to use afterwards.
func (w *blockWriter) wait() error {
	if w.queue != nil {
		close(w.queue)
		<-w.done
		w.queue = nil
	}
	return w.err()
}

// finish writes what remains.
func (w *blockWriter) finish() error {
	if err := w.wait(); err != nil {
		return err
	}
	_, err := w.file.WriteAt(*w.buffer, w.start)
	return err
}

func (w *blockWriter) release() {
	_ = w.wait() // Whoever cares has had the error from finish.
	recycle(w.buffer)
	w.buffer = nil
}

// blockReader reads a file through an aligned window.
type blockReader struct {
	file   vfs.File
	size   int64
	offset int64
	// start is the file offset of the window.
	start  int64
	window *[]byte
}

func openBlockReader(files vfs.FS, path string, window int) (*blockReader, error) {
	size, err := files.Size(path)
	if err != nil {
		return nil, err
	}
	file, err := files.Open(path, false)
	if err != nil {
		return nil, err
	}
	if size <= smallBuffer {
		window = min(window, smallBuffer)
	}
	return &blockReader{file: file, size: size, window: emptyBuffer(window)}, nil
}

func (r *blockReader) Read(p []byte) (int, error) {
	if r.offset >= r.size {
		return 0, io.EOF
	}
	if r.offset < r.start || r.offset >= r.start+int64(len(*r.window)) {
		r.start = r.offset &^ (blockSize - 1)
		window := (*r.window)[:cap(*r.window)]
		// Reading on past the end of the file would be unaligned, which direct I/O refuses.
		if whole := (r.size - r.start) &^ (blockSize - 1); whole < int64(len(window)) {
			window = window[:max(whole, blockSize)]
		}
		n, err := r.file.ReadAt(window, r.start)
		*r.window = window[:n]
		if err != nil && (!errors.Is(err, io.EOF) || r.offset >= r.start+int64(n)) {
			return 0, err
		}
	}
	n := copy(p, (*r.window)[r.offset-r.start:])
	r.offset += int64(n)
	return n, nil
}

func (r *blockReader) close() {
	recycle(r.window)
	_ = r.file.Close() // Nothing was written.
}
