package local

import (
	"path/filepath"
	"slices"
	"sync"

	"github.com/optstate/optstate/server/internal/vfs"
)

// maxRemembered summaries take about 16 MiB.
const maxRemembered = 1 << 16

// closedSummaries spares a listing the files of the sessions that this process has closed, which nothing can
// change until it opens them again.
type closedSummaries struct {
	mu     sync.Mutex
	byName map[string][]byte
}

func (c *closedSummaries) remember(name string, summary []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byName == nil {
		c.byName = map[string][]byte{}
	}
	if len(c.byName) < maxRemembered {
		c.byName[name] = summary
	}
}

func (c *closedSummaries) forget(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byName, name)
}

func (c *closedSummaries) recall(name string) []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byName[name]
}

// Summary implements store.Store.
func (s *Store) Summary(name string) ([]byte, error) {
	if summary := s.closed.recall(name); summary != nil {
		return summary, nil
	}
	dir, err := s.path(name)
	if err != nil {
		return nil, err
	}
	return readSummary(s.fs, dir)
}

func readSummary(files vfs.FS, dir string) ([]byte, error) {
	names, err := files.List(dir)
	if err != nil {
		return nil, notFound(err)
	}
	var newestSnapshot, newestSegment uint64
	for _, name := range names {
		if snapshot, ok := parseSnapshotName(name); ok {
			newestSnapshot = snapshot.seq
		} else if first, ok := parseSegmentName(name); ok {
			newestSegment = first
		}
	}
	if newestSegment == 0 || slices.Contains(names, contentsFile) {
		return nil, nil
	}
	newest, tail, err := surveySegment(files, filepath.Join(dir, segmentName(newestSegment)), newestSegment)
	if err != nil || tail.Unsealed || tail.Damage != nil || newest.last < newestSnapshot {
		return nil, notFound(err)
	}
	return newest.summary, nil
}
