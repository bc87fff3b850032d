package s3

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/store"
)

// usualDescription is enough of an entry's end for all but a long note.
const usualDescription = 16 << 10

// ahead fetches things in order, with the next few already on their way.
type ahead[T any] struct {
	fetch          func(index int) (T, error)
	started, count int
	queue          []chan fetched[T]
}

type fetched[T any] struct {
	value T
	err   error
}

// next returns io.EOF after the last.
func (a *ahead[T]) next() (value T, err error) {
	for ; a.started < a.count && len(a.queue) < window; a.started++ {
		result := make(chan fetched[T], 1)
		a.queue = append(a.queue, result)
		go func(index int) {
			value, err := a.fetch(index)
			result <- fetched[T]{value, err}
		}(a.started)
	}
	if len(a.queue) == 0 {
		return value, io.EOF
	}
	result := <-a.queue[0]
	a.queue = a.queue[1:]
	return result.value, result.err
}

// missing explains an object that should be there. It is no damage if a new owner may have pruned it.
func (l *sessionLog) missing(key string) error {
	if err := l.Confirm(); err != nil {
		return fmt.Errorf("%w: %w", store.ErrUnavailable, err)
	}
	return l.bucket.damage(key, "the object is missing")
}

func (l *sessionLog) corrupt(key string) error {
	return l.bucket.damage(key, "the object fails its checksum")
}

// describe reads an entry without its data. It may fail with errMissing.
func (l *sessionLog) describe(seq uint64) (*entry, error) {
	key := l.entryKey(seq)
	end, _, err := l.bucket.get(key, usualDescription)
	if err == nil && len(*end) == usualDescription && describedBytes(*end) > usualDescription {
		end, _, err = l.bucket.get(key, 0)
	}
	if err != nil {
		return nil, err
	}
	defer bufpool.Put(end)
	e, _, ok := decodeEntry(key, *end)
	if !ok {
		return nil, l.corrupt(key)
	}
	return e, nil
}

// fetch returns a whole object that should be there.
func (l *sessionLog) fetch(key string) (*[]byte, error) {
	object, _, err := l.bucket.get(key, 0)
	if errors.Is(err, errMissing) {
		return nil, l.missing(key)
	}
	return object, err
}

// blobReader reads the parts of a blob, and then the rest. It checks each part before it hands any of it over.
type blobReader struct {
	parts  ahead[*[]byte]
	rest   *[]byte
	held   *[]byte
	unread []byte
	err    error
}

func (l *sessionLog) newBlobReader(b blob, rest *[]byte) *blobReader {
	return &blobReader{rest: rest, parts: ahead[*[]byte]{count: b.Parts, fetch: func(index int) (*[]byte, error) {
		key := b.partKey(l.name, index)
		part, err := l.fetch(key)
		if err != nil {
			return nil, err
		}
		data, ok := unseal(key, *part)
		*part = data
		if !ok {
			return nil, l.corrupt(key)
		}
		return part, nil
	}}}
}

func (r *blobReader) Read(p []byte) (int, error) {
	for len(r.unread) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		bufpool.Put(r.held)
		r.held, r.err = r.parts.next()
		if errors.Is(r.err, io.EOF) {
			r.held = r.rest
		}
		if r.held != nil {
			r.unread = *r.held
		}
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

func (l *sessionLog) ReadSnapshot(seq uint64, read func(io.Reader) error) error {
	l.mu.Lock()
	all := slices.Clone(l.head.Snapshots)
	l.mu.Unlock()
	i := slices.IndexFunc(all, func(s snapshot) bool { return s.Seq == seq })
	if i < 0 {
		return fmt.Errorf("there is no snapshot at entry %d", seq)
	}
	parts := l.newBlobReader(all[i].blob, nil)
	readErr := read(parts)
	_, err := io.Copy(io.Discard, parts)
	return cmp.Or(err, readErr)
}

// record is a store.Record.
type record struct {
	*entry
	frames *blobReader
	label  [255]byte
	data   *[]byte
}

func (r *record) Seq() uint64  { return r.entry.Seq }
func (r *record) Note() []byte { return r.entry.Note }

func (r *record) Next() (label, data []byte, err error) {
	var header [frameHeaderSize]byte
	if _, err := io.ReadFull(r.frames, header[:]); err != nil {
		return nil, nil, err
	}
	bufpool.Put(r.data)
	label, r.data = r.label[:header[0]], bufpool.Get(int(min(le.Uint32(header[1:]), maxFrameData)))
	for _, piece := range [][]byte{label, *r.data} {
		if _, err := io.ReadFull(r.frames, piece); err != nil {
			return nil, nil, err
		}
	}
	return label, *r.data, nil
}

func (l *sessionLog) readRecord(seq uint64) (*record, error) {
	key := l.entryKey(seq)
	object, err := l.fetch(key)
	if err != nil {
		return nil, err
	}
	e, rest, ok := decodeEntry(key, *object)
	if ok {
		*object, ok = unseal(key, rest)
	}
	if !ok {
		return nil, l.corrupt(key)
	}
	return &record{entry: e, frames: l.newBlobReader(e.blob, object)}, l.checkRecord(e)
}

func (l *sessionLog) checkRecord(e *entry) error {
	if e.Base != nil || e.Deletion {
		return l.bucket.damage(l.entryKey(e.Seq), "the entry is not a record")
	}
	return nil
}

// visitAll fetches the entries after one sequence number and up to another, and visits them in order.
func visitAll[T any](
	l *sessionLog, after, through uint64, fetch func(seq uint64) (T, error), visit func(T) error,
) error {
	l.mu.Lock()
	pruned := after+1 < l.head.Floor
	l.mu.Unlock()
	if after >= through {
		return nil
	} else if pruned {
		return l.bucket.damage(l.entryKey(after+1), "the entry has been pruned")
	}
	entries := ahead[T]{
		count: int(through - after), fetch: func(index int) (T, error) { return fetch(after + 1 + uint64(index)) },
	}
	var err error
	for range entries.count {
		var found T
		found, err = entries.next()
		if err == nil {
			err = visit(found)
		}
		if err != nil {
			break
		}
	}
	// If the log has been deposed, what it read may be another deposed owner's, in the place of a pruned record.
	if lost := l.Confirm(); lost != nil {
		return fmt.Errorf("%w: %w", store.ErrUnavailable, lost)
	}
	return err
}

func (l *sessionLog) Replay(after, through uint64, visit func(store.Record) error) error {
	return visitAll(l, after, through, l.readRecord, func(r *record) error {
		err := visit(r)
		bufpool.Put(r.data)
		bufpool.Put(r.frames.held)
		return err
	})
}

func (l *sessionLog) Notes(after, through uint64, visit func(uint64, []byte) error) error {
	return visitAll(l, after, through, func(seq uint64) (*entry, error) {
		e, err := l.describe(seq)
		if errors.Is(err, errMissing) {
			return nil, l.missing(l.entryKey(seq))
		} else if err != nil {
			return nil, err
		}
		return e, l.checkRecord(e)
	}, func(e *entry) error { return visit(e.Seq, e.Note) })
}
