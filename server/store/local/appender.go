package local

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/internal/vfs"
	"github.com/optstate/optstate/server/store"
)

const (
	// headroom is kept written after the last record, so that urgent records fit on a full disk.
	headroom = 4 * blockSize
	// maxAhead makes the small steps that wait for zeros to be written fewer than one in 500.
	maxAhead = 4 << 20
	// idleDelay is how long a seal waits for the next sync before it gets one of its own.
	idleDelay = time.Second
)

// appender is the growing end of a log.
type appender struct {
	// mu is held throughout a record, to keep the idle timer off the file.
	mu sync.Mutex
	// segment is nil if the next record needs a new one.
	segment *segment
	// split asks for a new segment. An urgent record ignores it, since there may be no room for one.
	split bool
	// file is open from a record until the log has been idle.
	file vfs.File
	idle *time.Timer
}

// rest makes the last seal durable and closes the file.
func (a *appender) rest() error {
	if a.file == nil {
		return nil
	}
	err := errors.Join(a.file.Sync(), a.file.Close())
	a.file = nil
	if err != nil {
		a.segment = nil // One seal may be torn on disk, so the other must not be overwritten.
	}
	return err
}

func (a *appender) restIfIdle() {
	if a.mu.TryLock() {
		defer a.mu.Unlock()
		_ = a.rest() // Every record is durable already.
	}
}

// unlock ends a record, or an attempt to begin one.
func (a *appender) unlock() {
	if a.idle == nil {
		a.idle = time.AfterFunc(idleDelay, a.restIfIdle)
	}
	a.idle.Reset(idleDelay)
	a.mu.Unlock()
}

func (a *appender) close() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.idle != nil {
		a.idle.Stop()
	}
	return a.rest()
}

// leave abandons the segment. Its last seal needs no sync, since whatever follows implies its last record.
func (a *appender) leave() {
	if a.file != nil {
		_ = a.file.Close() // Every record is durable already.
	}
	a.file, a.segment, a.split = nil, nil, false
}

func (l *sessionLog) Split() {
	l.appender.mu.Lock()
	defer l.appender.mu.Unlock()
	l.appender.split = true
}

// startSegment makes an empty segment for the entries after the last.
func (l *sessionLog) startSegment(summary []byte) error {
	first, salt := l.Last()+1, rand.Uint64()
	s := &segment{
		seal: seal{salt: salt, first: first, last: first - 1, end: firstRecord, chain: salt, summary: summary},
		path: filepath.Join(l.home, segmentName(first)),
	}
	contents := make([]byte, firstRecord+headroom)
	s.encode(contents[:blockSize])
	copy(contents[blockSize:], contents[:blockSize])
	temp, size, err := l.writeTemp(segmentExtension, func(w io.Writer) error {
		_, err := w.Write(contents)
		return err
	})
	if err != nil {
		return err
	}
	s.size = size
	// From here the new file may exist, and would hide later records in the old one.
	l.appender.leave()
	if err := l.publish(temp, segmentName(first)); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.segments = append(slices.DeleteFunc(l.segments, func(old *segment) bool { return old.first == first }), s)
	l.appender.segment = s
	return nil
}

func (l *sessionLog) Append(urgent bool) (store.RecordWriter, error) {
	if err := l.store.markFormat(); err != nil {
		return nil, err
	}
	if err := l.endBackup(); err != nil {
		return nil, err
	}
	a := &l.appender
	a.mu.Lock()
	var err error
	if a.segment == nil || a.split && !urgent {
		err = l.startSegment(nil)
	}
	if err == nil && a.file == nil {
		a.file, err = l.store.fs.Open(a.segment.path, true)
	}
	if err != nil {
		a.unlock()
		return nil, classify(err)
	}
	w := &recordWriter{log: l, urgent: urgent, seal: a.segment.seal, blocks: newBlockWriter(a.file, a.segment.end)}
	w.seal.last++
	_ = w.frame(beginFrame, markLabel(w.seal.last, rand.Uint64()), nil) // It only fills the buffer.
	return w, nil
}

// recordWriter writes one record. Its seal and file size become the segment's on commit.
type recordWriter struct {
	log    *sessionLog
	urgent bool
	seal   seal
	size   int64
	blocks *blockWriter
	header frameHeader
}

func (w *recordWriter) Write(label, data []byte) error {
	return w.log.failure(w.frame(dataFrame, label, data))
}

func (w *recordWriter) frame(kind byte, label, data []byte) (err error) {
	if len(label) > 255 || len(data) > maxFrameData {
		return fmt.Errorf("a frame of %d bytes is too large for the log", len(data))
	}
	w.header = newFrameHeader(w.seal.chain, kind, label, data)
	w.seal.chain = w.header.chain()
	for _, part := range [...][]byte{w.header[:], label, data} {
		_, err = w.blocks.Write(part) // An error stays, so the last call reports it.
	}
	return err
}

func (w *recordWriter) Commit(note, summary []byte) error {
	if err := w.prepare(note); err != nil {
		w.Abort()
		return w.log.failure(err)
	}
	a := &w.log.appender
	err := w.log.failure(w.blocks.finish())
	if errors.Is(err, store.ErrFull) { // The last block, which ends the commit frame, was not written.
		w.Abort()
		return err
	}
	defer a.unlock()
	defer w.blocks.release()
	if err == nil && !w.log.isStaged {
		err = a.file.Sync()
	}
	if err == nil {
		w.seal.summary = summary
		err = w.writeSeal()
	}
	if err != nil {
		a.leave() // A second sync could succeed without writing anything.
		return unknown(err)
	}
	w.log.mu.Lock()
	defer w.log.mu.Unlock()
	w.log.last = w.seal.last
	a.segment.seal, a.segment.size, a.segment.nextSlot = w.seal, w.size, 1-a.segment.nextSlot
	return nil
}

// prepare does all that can fail without the record becoming whole.
func (w *recordWriter) prepare(note []byte) error {
	err := w.frame(commitFrame, markLabel(w.seal.last, xxh3.Hash(note)), note)
	start, end := w.seal.end, blockCeil(w.blocks.offset())
	_, _ = w.blocks.Write(zeros[:end-w.blocks.offset()]) // wait reports the same error.
	if err := errors.Join(err, w.blocks.wait()); err != nil {
		return err
	}
	w.seal.end = end
	a := &w.log.appender
	w.size = max(a.segment.size, end)
	if !w.urgent && w.size < end+headroom {
		// A small record syncs much faster into blocks that were written before, so write well ahead of those.
		ahead := int64(headroom)
		if end-start <= smallBuffer {
			ahead = max(ahead, min(end, maxAhead))
		}
		for goal := w.size + ahead; w.size < goal; {
			written, err := a.file.WriteAt(zeros[:min(goal-w.size, largeBuffer)], w.size)
			if err != nil {
				return err
			}
			w.size += int64(written)
		}
	}
	return nil
}

func (w *recordWriter) writeSeal() error {
	block := bufpool.Get(blockSize)
	defer bufpool.Put(block)
	w.seal.encode(*block)
	a := &w.log.appender
	_, err := a.file.WriteAt(*block, a.segment.nextSlot*blockSize)
	return err
}

// Abort gives back the room that the record took, and erases its beginning so that it is not reported as
// torn. Neither needs to succeed, since a record without its commit frame never counts.
func (w *recordWriter) Abort() {
	a := &w.log.appender
	defer a.unlock()
	w.blocks.release()
	touchedFile := w.blocks.start > a.segment.end || w.seal.end > a.segment.end
	if touchedFile && a.file.Truncate(a.segment.size) == nil && a.segment.size > a.segment.end {
		_, _ = a.file.WriteAt(zeros[:blockSize], a.segment.end)
	}
}
