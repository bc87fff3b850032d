package local

import (
	"path/filepath"
	"sync"
	"time"
)

const (
	// spareLife is how long a spare may take up room without being used.
	spareLife = 5 * time.Minute

	leastSpareObject    = 16 << 10
	maxSpareObjectBytes = 8 << 30
)

// spares holds one pruned segment and one pruned snapshot under temporary names, for the next of their kind.
// Overwriting blocks is much faster than freeing them and allocating others, and syncs with no journal commit.
type spares struct {
	mu sync.Mutex
	// paths is by extension.
	paths map[string]string
	// objects are the recycled objects, oldest first.
	objects []spare
	expiry  *time.Timer
}

type spare struct {
	path string
	size int64
}

// keepAsSpare reports whether it has taken a pruned file. It does so only while the log grows and has room, so
// that pruning to free space does free it.
func (l *sessionLog) keepAsSpare(path string) bool {
	s := &l.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	if spare, wanted := s.paths[filepath.Ext(path)]; !wanted || spare != "" {
		return false
	}
	temp := tempPath(l.dir)
	if l.store.fs.Rename(path, temp) != nil {
		return false
	}
	// The old name must not come back after a crash, with other contents.
	if l.syncRemovals() != nil {
		return l.store.fs.RemoveAll(temp) == nil
	}
	s.paths[filepath.Ext(path)] = temp
	l.prolongSpares()
	return true
}

// syncRemovals keeps a crash from bringing back the files that have been pruned.
func (l *sessionLog) syncRemovals() error { return l.store.fs.SyncDir(l.dir) }

// prolongSpares needs the spares' lock.
func (l *sessionLog) prolongSpares() {
	if l.spares.expiry == nil {
		l.spares.expiry = time.AfterFunc(spareLife, l.DropSpares)
	}
	l.spares.expiry.Reset(spareLife)
}

// keepSpareObject needs no sync: if a crash brings the old name back, nothing refers to it.
func (l *sessionLog) keepSpareObject(path string) error {
	size, err := l.store.fs.Size(path)
	if err != nil {
		return err
	}
	s := &l.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	kept := size
	for _, other := range s.objects {
		kept += other.size
	}
	if size < leastSpareObject || kept > maxSpareObjectBytes {
		return l.store.fs.RemoveAll(path)
	}
	temp := tempPath(l.dir)
	if err := l.store.fs.Rename(path, temp); err != nil {
		return err
	}
	s.objects = append(s.objects, spare{temp, size})
	l.prolongSpares()
	return nil
}

// takeSpareObject returns the oldest spare for an object that is large enough to gain by one, if there is any.
func (l *sessionLog) takeSpareObject(expected int64) (taken spare) {
	s := &l.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	if expected >= leastSpareObject && len(s.objects) > 0 {
		taken, s.objects = s.objects[0], s.objects[1:]
	}
	return taken
}

// takeSpare returns the spare with an extension, if there is one, and asks for another.
func (l *sessionLog) takeSpare(extension string) string {
	s := &l.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.paths == nil {
		s.paths = map[string]string{}
	}
	spare := s.paths[extension]
	s.paths[extension] = ""
	return spare
}

func (l *sessionLog) DropSpares() {
	s := &l.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, extension := range []string{segmentExtension, snapshotExtension} {
		if spare := s.paths[extension]; spare != "" {
			_ = l.store.fs.RemoveAll(spare) // If this fails, the next Open tries again.
		}
	}
	for _, object := range s.objects {
		_ = l.store.fs.RemoveAll(object.path) // As above.
	}
	s.paths, s.objects = nil, nil
	if s.expiry != nil {
		s.expiry.Stop()
	}
}
