package local

import (
	"errors"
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

// keepSpareObjects takes objects that have been given temporary names.
func (l *sessionLog) keepSpareObjects(renamed []spare) error {
	// An old name must not come back after a crash, for a file that has become another object.
	usable := len(renamed) > 0 && l.syncRemovals() == nil
	s := &l.spares
	s.mu.Lock()
	var kept int64
	for _, object := range s.objects {
		kept += object.size
	}
	for usable && len(renamed) > 0 && kept+renamed[0].size <= maxSpareObjectBytes {
		kept += renamed[0].size
		s.objects, renamed = append(s.objects, renamed[0]), renamed[1:]
		l.prolongSpares()
	}
	s.mu.Unlock()
	var errs []error
	for _, object := range renamed {
		errs = append(errs, l.store.fs.RemoveAll(object.path))
	}
	return errors.Join(errs...)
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
