package local

import (
	"path/filepath"
	"sync"
	"time"
)

// spareLife is how long a spare may take up room without being used.
const spareLife = 5 * time.Minute

// spares holds one pruned segment and one pruned snapshot under temporary names, for the next of their kind.
// Overwriting blocks is much faster than freeing them and allocating others, and syncs with no journal commit.
type spares struct {
	mu sync.Mutex
	// paths is by extension.
	paths  map[string]string
	expiry *time.Timer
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
	if l.store.fs.SyncDir(l.dir) != nil {
		return l.store.fs.RemoveAll(temp) == nil
	}
	s.paths[filepath.Ext(path)] = temp
	if s.expiry == nil {
		s.expiry = time.AfterFunc(spareLife, l.dropSpares)
	}
	s.expiry.Reset(spareLife)
	return true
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

func (l *sessionLog) dropSpares() {
	s := &l.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, extension := range []string{segmentExtension, snapshotExtension} {
		if spare := s.paths[extension]; spare != "" {
			_ = l.store.fs.RemoveAll(spare) // If this fails, the next Open tries again.
		}
	}
	if s.paths = nil; s.expiry != nil {
		s.expiry.Stop()
	}
}
