package local

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/optstate/optstate/server/internal/vfs"
	"github.com/optstate/optstate/server/store"
)

// writeTemp writes a durable file under a temporary name, and returns its size. A segment that is written over
// a spare keeps the spare's length.
func (l *sessionLog) writeTemp(extension string, write func(io.Writer) error) (temp string, size int64, err error) {
	var file vfs.File
	temp = l.takeSpare(extension)
	if temp == "" {
		temp = tempPath(l.dir)
		file, err = l.store.fs.Create(temp)
	} else {
		size, err = l.store.fs.Size(temp)
		if err == nil {
			file, err = l.store.fs.Open(temp, true)
		}
	}
	if err != nil {
		return "", 0, l.failure(err)
	}
	blocks := newBlockWriter(file, 0)
	if err = write(blocks); err == nil {
		err = blocks.finish()
	}
	written := blocks.offset()
	blocks.release()
	if err == nil && size > written && extension == snapshotExtension {
		size, err = written, file.Truncate(written)
	}
	if err := l.closeTemp(temp, file, err); err != nil {
		return "", 0, err
	}
	return temp, max(size, written), nil
}

// closeTemp makes a temporary file durable, or removes it if writing it has failed.
func (l *sessionLog) closeTemp(temp string, file vfs.File, outcome error) error {
	if outcome == nil {
		outcome = file.Sync()
	}
	if err := errors.Join(outcome, file.Close()); err != nil {
		_ = l.store.fs.RemoveAll(temp) // If this fails, the next Open tries again.
		return l.failure(err)
	}
	return nil
}

// failure classifies an error from writing, and gives up the spares if the disk is full.
func (l *sessionLog) failure(err error) error {
	if err = classify(err); errors.Is(err, store.ErrFull) {
		l.DropSpares()
	}
	return err
}

// publish durably gives a temporary file its name. A new session's files are synced together, by moveHome.
func (l *sessionLog) publish(temp, name string) error {
	if err := l.store.fs.Rename(temp, filepath.Join(l.dir, name)); err != nil {
		_ = l.store.fs.RemoveAll(temp) // As in writeTemp.
		return err
	}
	if l.dir != l.home {
		return nil
	}
	return l.store.fs.SyncDir(l.dir)
}

func (l *sessionLog) writeSnapshot(seq, step uint64, write func(io.Writer) error) (string, snapshotFile, error) {
	if err := l.store.markFormat(); err != nil {
		return "", snapshotFile{}, err
	}
	hash := xxh3.New()
	temp, size, err := l.writeTemp(snapshotExtension, func(w io.Writer) error { return write(io.MultiWriter(hash, w)) })
	return temp, snapshotFile{seq: seq, step: step, checksum: hash.Sum64(), size: size}, err
}

func (l *sessionLog) Snapshot(seq, step uint64, write func(io.Writer) error) error {
	temp, snapshot, err := l.writeSnapshot(seq, step, write)
	if err == nil {
		err = l.publish(temp, snapshot.name())
	}
	if err == nil {
		l.addSnapshot(snapshot)
	}
	return classify(err)
}

func (l *sessionLog) Rebase(step uint64, summary []byte, write func(io.Writer) error) error {
	temp, snapshot, err := l.writeSnapshot(l.Last()+1, step, write)
	if err != nil {
		return err
	}
	l.appender.mu.Lock()
	defer l.appender.mu.Unlock()
	l.appender.leave()
	isNew := l.dir != l.home
	if err := l.publish(temp, snapshot.name()); err != nil && isNew {
		return classify(err)
	} else if err != nil {
		return unknown(err)
	}
	l.addSnapshot(snapshot)
	_ = l.startSegment(summary) // It is there for the summary. If this fails, the next Append starts one.
	if isNew {
		return l.moveHome()
	}
	return nil
}

// moveHome makes a new session exist.
func (l *sessionLog) moveHome() error {
	if err := l.store.fs.SyncDir(l.dir); err != nil {
		return classify(err)
	}
	if err := l.store.fs.Rename(l.dir, l.home); errors.Is(err, fs.ErrExist) {
		return store.ErrExists
	} else if err != nil {
		return classify(err)
	}
	l.dir = l.home
	l.store.closed.forget(l.name) // Its files may have been removed by hand.
	if err := l.store.fs.SyncDir(l.store.sessions); err != nil {
		return unknown(err)
	}
	return nil
}

func (l *sessionLog) ReadSnapshot(seq uint64, read func(io.Reader) error) error {
	l.mu.Lock()
	i := slices.IndexFunc(l.snapshots, func(s snapshotFile) bool { return s.seq == seq })
	if i < 0 {
		l.mu.Unlock()
		return fmt.Errorf("there is no snapshot at entry %d", seq)
	}
	snapshot := l.snapshots[i]
	l.mu.Unlock()

	path := filepath.Join(l.dir, snapshot.name())
	blocks, err := openBlockReader(l.store.fs, path, largeBuffer)
	if err != nil {
		return err
	}
	defer blocks.close()
	hash := xxh3.New()
	readErr := read(io.TeeReader(blocks, hash))
	if _, err := io.Copy(hash, blocks); err != nil {
		return err
	}
	if hash.Sum64() != snapshot.checksum {
		return &store.DamageError{File: path, Offset: -1, Cause: "the snapshot fails its checksum"}
	}
	return readErr
}
