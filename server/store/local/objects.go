package local

import (
	"errors"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/optstate/optstate/server/internal/vfs"
	"github.com/optstate/optstate/server/store"
)

const (
	objectExtension = ".bin"
	// bestObjectSize makes the syncs of a file cost little beside its writing.
	bestObjectSize = 512 << 20
)

// objects are the files NAME.bin in a session's directory.
type objects struct{ log *sessionLog }

func (l *sessionLog) Objects() store.Objects { return objects{l} }

func (o objects) BestSize() int64 { return bestObjectSize }

func (o objects) Locate(name string) string { return filepath.Join(o.log.dir, name+objectExtension) }

func (o objects) Create(name string, expected int64) (store.ObjectWriter, error) {
	l := o.log
	if err := errors.Join(store.CheckObjectName(name), l.store.markFormat()); err != nil {
		return nil, err
	}
	w := &objectWriter{log: l, name: name + objectExtension, spare: l.takeSpareObject(expected)}
	var err error
	if w.path == "" {
		w.path = tempPath(l.dir)
		w.file, err = l.store.fs.Create(w.path)
	} else {
		w.file, err = l.store.fs.Open(w.path, true)
	}
	if err != nil {
		return nil, l.failure(err)
	}
	return w, nil
}

type objectWriter struct {
	log  *sessionLog
	name string
	// spare is the temporary file, and the size that it had at first.
	spare
	file    vfs.File
	written int64
}

func (w *objectWriter) Write(p []byte) (int, error) {
	n, err := w.file.WriteAt(p, w.written)
	w.written += int64(n)
	return n, w.log.failure(err)
}

func (w *objectWriter) Commit() (err error) {
	if w.size > w.written {
		err = w.file.Truncate(w.written)
	}
	if err := w.log.closeTemp(w.path, w.file, err); err != nil {
		return err
	}
	return w.log.failure(w.log.publish(w.path, w.name))
}

func (w *objectWriter) Abort() {
	_ = w.file.Close()                   // Its contents no longer matter.
	_ = w.log.store.fs.RemoveAll(w.path) // If this fails, the next Open tries again.
}

func (o objects) Open(name string) (store.ObjectReader, error) {
	if err := store.CheckObjectName(name); err != nil {
		return nil, err
	}
	path := o.Locate(name)
	file, err := o.log.store.fs.Open(path, false)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, &store.DamageError{File: path, Offset: -1, Cause: "the file is missing"}
	} else if err != nil {
		return nil, err
	}
	return objectReader{o.log.store.fs, path, file}, nil
}

type objectReader struct {
	fs   vfs.FS
	path string
	file vfs.File
}

func (r objectReader) ReadAt(p []byte, offset int64) error {
	n, err := r.file.ReadAt(p, offset)
	if n == len(p) {
		return nil
	}
	// A direct read that meets the end of the file may fail otherwise than with EOF.
	if size, sizeErr := r.Size(); errors.Is(err, io.EOF) || sizeErr == nil && size < offset+int64(len(p)) {
		return &store.DamageError{File: r.path, Offset: offset + int64(n), Cause: "the file ends too soon"}
	}
	return err
}

func (r objectReader) Size() (int64, error) { return r.fs.Size(r.path) }
func (r objectReader) Close()               { _ = r.file.Close() } // Nothing was written.

func (o objects) List() ([]store.Object, error) {
	files, err := o.log.store.fs.List(o.log.dir)
	if err != nil {
		return nil, err
	}
	var list []store.Object
	for _, file := range files {
		name, isObject := strings.CutSuffix(file, objectExtension)
		if !isObject || store.CheckObjectName(name) != nil {
			continue
		}
		size, err := o.log.store.fs.Size(o.Locate(name))
		if err == nil {
			list = append(list, store.Object{Name: name, Bytes: size})
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	slices.SortFunc(list, func(a, b store.Object) int { return strings.Compare(a.Name, b.Name) })
	return list, nil
}

func (o objects) Remove(names ...string) error {
	var errs []error
	for _, name := range names {
		err := store.CheckObjectName(name)
		if err == nil {
			err = o.log.store.fs.RemoveAll(o.Locate(name))
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (o objects) Recycle(names ...string) error {
	files := o.log.store.fs
	var renamed []spare
	var needless []string
	for _, name := range names {
		size, err := files.Size(o.Locate(name))
		temp := tempPath(o.log.dir)
		if err == nil && store.CheckObjectName(name) == nil && size >= leastSpareObject &&
			files.Rename(o.Locate(name), temp) == nil {
			renamed = append(renamed, spare{temp, size})
		} else {
			needless = append(needless, name)
		}
	}
	return errors.Join(o.Remove(needless...), o.log.keepSpareObjects(renamed))
}
