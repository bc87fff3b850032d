package s3

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/optstate/optstate/server/store"
)

// sessionLog is one server's tenure of a session.
type sessionLog struct {
	bucket      *bucket
	name, owner string
	// inspects says that the log is only read, so that whoever owns the session may.
	inspects bool

	// storing is held while the head is written.
	storing sync.Mutex

	mu sync.Mutex
	// head may be ahead of the stored one, whose ETag is etag and whose Last is entered.
	head    head
	etag    string
	entered uint64
	// last is a deletion until a new session's first base.
	last *entry
	// lost is why the log can change nothing more.
	lost error
}

var _ store.SharedLog = (*sessionLog)(nil)

func (l *sessionLog) Tail() store.Tail { return store.Tail{} }
func (l *sessionLog) Split()           {}
func (l *sessionLog) Close() error     { return nil }
func (l *sessionLog) Last() uint64     { return l.latest().Seq }

func (l *sessionLog) latest() *entry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.last
}

func (l *sessionLog) usable() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lost
}

func (l *sessionLog) writable() error {
	if err := l.usable(); err != nil {
		return err
	}
	return l.bucket.markFormat()
}

func (l *sessionLog) lose(cause error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lost = cause
	return cause
}

// doubt ends the log after a commit whose outcome cannot be told.
func (l *sessionLog) doubt(cause error) error {
	return unknownError{l.lose(store.ErrConflict), cause}
}

// unknownError is ErrUnknown and ErrConflict, though it need not be another server that is in the way.
type unknownError struct{ conflict, cause error }

func (e unknownError) Error() string   { return fmt.Sprintf("%v: %v", store.ErrUnknown, e.cause) }
func (e unknownError) Unwrap() []error { return []error{store.ErrUnknown, e.conflict} }

func (l *sessionLog) newBlob() blob { return blob{Seq: l.Last() + 1, Nonce: rand.Text()} }

func (l *sessionLog) entryKey(seq uint64) string { return logDir(l.name) + entryName(seq) }

// commit makes an entry the next, once its parts are uploaded. It appends to rest.
func (l *sessionLog) commit(e *entry, rest []byte) error {
	if err := l.enterBase(); err != nil {
		return err
	}
	ours, err := l.create(e, rest)
	if err != nil {
		return err
	}
	switch floor, err := l.look(); {
	case err != nil:
		return l.doubt(err)
	case e.Seq < floor: // What was found at that key, or not found, proves nothing.
		return l.doubt(store.ErrConflict)
	case !ours:
		return l.lose(store.ErrConflict)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.last = e
	if e.Base != nil {
		l.head.addBase(*e.Base)
	}
	return nil
}

// enterBase readies the log for an entry. A takeover looks for a base only in the head and at the end.
func (l *sessionLog) enterBase() error {
	l.mu.Lock()
	due, lost := l.last.Base != nil && l.entered < l.last.Seq, l.lost
	l.mu.Unlock()
	if lost != nil || !due {
		return lost
	}
	return l.change(func(h *head) { h.claim(l.owner) })
}

// create reports whether the entry at e's place is e.
func (l *sessionLog) create(e *entry, rest []byte) (ours bool, err error) {
	key, sent := l.entryKey(e.Seq), false
	object := encodeEntry(key, e, rest)
	for try := range writeTries {
		time.Sleep(pause(try))
		if _, err = l.bucket.put(key, object, ""); err == nil {
			return true, nil
		}
		sent = sent || !errors.Is(err, errUnsent)
		if !sent && !errors.Is(err, errCondition) {
			return false, storeError(err)
		}
		// Absence settles nothing, since a request that was given up may be on its way still.
		if found, readErr := l.describe(e.Seq); readErr == nil {
			return found.Nonce == e.Nonce, nil
		} else if !errors.Is(readErr, errMissing) {
			break
		}
	}
	if !sent {
		return false, l.lose(store.ErrConflict)
	}
	return false, l.doubt(err)
}

func (l *sessionLog) Append(bool) (store.RecordWriter, error) {
	if err := l.writable(); err != nil {
		return nil, err
	}
	return &recordWriter{l.newUpload(l.newBlob())}, nil
}

type recordWriter struct{ *upload }

func (w recordWriter) Write(label, data []byte) error {
	if len(label) > 255 || len(data) > maxFrameData {
		return fmt.Errorf("a frame with %d bytes of label and %d of data is too large", len(label), len(data))
	}
	header := le.AppendUint32(append(make([]byte, 0, frameHeaderSize), byte(len(label))), uint32(len(data)))
	for _, piece := range [][]byte{header, label, data} {
		if _, err := w.upload.Write(piece); err != nil {
			return err
		}
	}
	return nil
}

func (w recordWriter) Commit(note, summary []byte) (err error) {
	defer func() { w.end(err) }()
	if err := w.wait(); err != nil {
		return err
	}
	position := w.log.latest().Position + max(w.bytes+int64(len(note)), leastRecordBytes)
	return w.log.commit(&entry{blob: w.blob, Position: position, Summary: slices.Clone(summary), Note: note}, *w.rest)
}

var errAborted = errors.New("the record was aborted")

func (w recordWriter) Abort() { w.end(errAborted) }

// uploadSnapshot returns the upload for the caller to end, also after an error.
func (l *sessionLog) uploadSnapshot(seq, step uint64, write func(io.Writer) error) (*upload, snapshot, error) {
	u := l.newUpload(blob{Seq: seq, Nonce: rand.Text()})
	err := l.writable()
	hash := xxh3.New()
	if err == nil {
		err = write(io.MultiWriter(hash, u))
	}
	if err == nil {
		u.send()
		err = u.wait()
	}
	return u, snapshot{blob: u.blob, Step: step, Bytes: u.bytes, Checksum: hash.Sum64()}, err
}

func (l *sessionLog) Rebase(step uint64, summary []byte, write func(io.Writer) error) error {
	before := l.latest()
	u, base, err := l.uploadSnapshot(before.Seq+1, step, write)
	base.Position = before.Position
	if err == nil {
		err = l.commit(&entry{
			blob: base.blob, Position: base.Position, Summary: slices.Clone(summary), Base: &base,
		}, nil)
	}
	u.end(err)
	if err != nil {
		if before.Deletion && errors.Is(err, store.ErrConflict) && !errors.Is(err, store.ErrUnknown) {
			return store.ErrExists
		}
		return err
	}
	// Only its head puts a new session in listings. After a conflict, another server has written one.
	if err := l.enterBase(); err != nil && before.Deletion && !errors.Is(err, store.ErrConflict) {
		return l.doubt(err)
	}
	return nil
}

func (l *sessionLog) Snapshot(seq, step uint64, write func(io.Writer) error) error {
	at, err := l.describe(seq)
	if errors.Is(err, errMissing) {
		return l.missing(l.entryKey(seq))
	} else if err != nil {
		return err
	}
	u, taken, err := l.uploadSnapshot(seq, step, write)
	u.end(err)
	if err != nil {
		return err
	}
	taken.Position = at.Position
	return l.change(func(h *head) { h.addSnapshot(taken) })
}

func (l *sessionLog) Snapshots() []store.Snapshot {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := l.head.Snapshots
	list := make([]store.Snapshot, len(all))
	for i, s := range all {
		list[i] = store.Snapshot{Seq: s.Seq, Step: s.Step, Bytes: s.Bytes, Checksum: s.Checksum, Through: s.Through}
		if s.Through == 0 {
			list[i].Through = l.last.Seq
		}
		end := l.last.Position
		if i+1 < len(all) {
			end = all[i+1].Position
		}
		if list[i].Through > s.Seq {
			list[i].LogBytes = max(0, end-s.Position)
		}
	}
	return list
}
