package s3

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/store"
)

// bestObjectSize is small because an object waits in memory until it is whole. Callers send several at once.
const bestObjectSize = 4 << 20

func objectsDir(session string) string { return formatDir + "objects/" + session + "/" }

// objects are those of one session. The directory has the session's first entry in its name, so that a late
// request about a deleted session cannot harm the next of that name.
type objects struct {
	bucket *bucket
	dir    string
}

func (b *bucket) objects(session string, born uint64) objects {
	return objects{b, objectsDir(session) + entryName(max(born, 1)) + "/"}
}

func (l *sessionLog) Objects() store.Objects {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.bucket.objects(l.name, l.head.born())
}

// Objects implements store.SharedStore.
func (s *Store) Objects(name string) (store.Objects, error) {
	l, err := s.newLog(name)
	if err != nil {
		return nil, err
	}
	stored, _, err := l.readHead()
	if err != nil {
		return nil, err
	} else if stored.Owner == "" {
		return nil, store.ErrNotFound
	}
	return s.bucket.objects(name, stored.born()), nil
}

func (o objects) BestSize() int64           { return bestObjectSize }
func (o objects) Locate(name string) string { return o.bucket.url(o.dir + name) }

func (o objects) Create(name string, _ int64) (store.ObjectWriter, error) {
	if err := errors.Join(store.CheckObjectName(name), o.bucket.markFormat()); err != nil {
		return nil, err
	}
	return &objectWriter{bucket: o.bucket, key: o.dir + name, data: emptyBuffer(smallBuffer)}, nil
}

type objectWriter struct {
	bucket *bucket
	key    string
	data   *[]byte
}

func (w *objectWriter) Write(p []byte) (int, error) {
	if size := len(*w.data) + len(p); size > cap(*w.data) {
		small := w.data
		w.data = emptyBuffer(max(size, 2*len(*small)))
		*w.data = append(*w.data, *small...)
		bufpool.Put(small)
	}
	*w.data = append(*w.data, p...)
	return len(p), nil
}

func (w *objectWriter) Commit() error {
	defer w.Abort()
	_, err := w.bucket.put(w.key, *w.data, anyVersion)
	return storeError(err)
}

func (w *objectWriter) Abort() {
	bufpool.Put(w.data)
	w.data = nil
}

func (o objects) Open(name string) (store.ObjectReader, error) {
	return objectReader{o.bucket, o.dir + name}, store.CheckObjectName(name)
}

type objectReader struct {
	bucket *bucket
	key    string
}

func (r objectReader) ReadAt(p []byte, offset int64) error {
	return r.explain(r.bucket.readAt(r.key, p, offset))
}

func (r objectReader) Size() (int64, error) {
	_, size, err := r.bucket.stat(r.key)
	return size, r.explain(err)
}

func (r objectReader) Close() {}

func (r objectReader) explain(err error) error {
	if errors.Is(err, errMissing) {
		return r.bucket.damage(r.key, "the object is missing")
	}
	return err
}

func (o objects) List() ([]store.Object, error) {
	var list []store.Object
	for found, err := range o.bucket.list(o.dir, "", maxKeys) {
		if err != nil {
			return nil, err
		} else if store.CheckObjectName(found.name) == nil {
			list = append(list, store.Object{Name: found.name, Bytes: found.size})
		}
	}
	slices.SortFunc(list, func(a, b store.Object) int { return strings.Compare(a.Name, b.Name) })
	return list, nil
}

func (o objects) Remove(names ...string) error {
	keys := make([]string, len(names))
	for i, name := range names {
		if err := store.CheckObjectName(name); err != nil {
			return err
		}
		keys[i] = o.dir + name
	}
	return o.bucket.remove(keys)
}

func (o objects) Recycle(names ...string) error { return o.Remove(names...) }

// sweepObjects removes the objects of the sessions of this name that began below a floor, and so are deleted.
func (l *sessionLog) sweepObjects(floor uint64) error {
	for found, err := range l.bucket.list(objectsDir(l.name), "", maxKeys) {
		if err != nil {
			return err
		}
		born := seqOf(found.name)
		if born == 0 || born >= floor {
			continue
		}
		deleted := l.bucket.objects(l.name, born)
		list, err := deleted.List()
		if err != nil {
			return fmt.Errorf("listing the objects of a deleted session: %w", err)
		}
		names := make([]string, len(list))
		for i, object := range list {
			names[i] = object.Name
		}
		if err := deleted.Remove(names...); err != nil {
			return err
		}
	}
	return nil
}
