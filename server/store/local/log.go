package local

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/optstate/optstate/server/store"
)

// sessionLog is a session's directory. This file holds its inventory; appender.go and snapshot.go add to it.
type sessionLog struct {
	store *Store
	name  string
	// dir is temporary until the first base is committed, and then home.
	dir, home string
	tail      store.Tail
	appender  appender
	spares    spares
	// isBackup holds until a record is added. isStaged says that records need not be synced one by one.
	isBackup, isStaged bool

	mu        sync.Mutex
	last      uint64
	segments  []*segment
	snapshots []snapshotFile
}

func (l *sessionLog) survey(names []string) error {
	for _, name := range names {
		path := filepath.Join(l.dir, name)
		if snapshot, ok := parseSnapshotName(name); ok {
			size, err := l.store.fs.Size(path)
			if err != nil {
				return err
			}
			snapshot.size = size
			l.snapshots = append(l.snapshots, snapshot)
		} else if first, ok := parseSegmentName(name); ok {
			found, tail, err := surveySegment(l.store.fs, path, first)
			if err != nil {
				return err
			}
			if n := len(l.segments); n > 0 {
				l.segments[n-1].last = min(l.segments[n-1].last, first-1)
			}
			l.segments, l.tail, l.last = append(l.segments, found), tail, found.last
		}
	}
	if len(l.snapshots) == 0 {
		l.tail.Damage = &store.DamageError{File: l.dir, Offset: -1, Cause: "there is no snapshot"}
		return nil
	}
	newest := l.snapshots[len(l.snapshots)-1].seq
	if newest > l.last {
		l.last, l.tail = newest, store.Tail{}
	}
	if n := len(l.segments); n > 0 && l.tail == (store.Tail{}) && l.segments[n-1].last == l.last {
		l.appender.segment, l.appender.split = l.segments[n-1], l.segments[n-1].first <= newest
	}
	return nil
}

func (l *sessionLog) Tail() store.Tail { return l.tail }

func (l *sessionLog) Last() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.last
}

func (l *sessionLog) Snapshots() []store.Snapshot {
	l.mu.Lock()
	defer l.mu.Unlock()
	list := make([]store.Snapshot, len(l.snapshots))
	for i, file := range l.snapshots {
		list[i] = store.Snapshot{
			Seq: file.seq, Step: file.step, Bytes: file.size, Checksum: file.checksum, Through: file.seq,
		}
		for _, s := range l.segments {
			if s.first <= list[i].Through+1 {
				list[i].Through = max(list[i].Through, s.last)
			}
			if s.first > file.seq && (i+1 == len(list) || s.first <= l.snapshots[i+1].seq) {
				list[i].LogBytes += s.end
			}
		}
	}
	return list
}

func (l *sessionLog) Replay(after, through uint64, visit func(store.Record) error) error {
	return l.read(after, through, false, func(r *segmentReader) error { return visit(r) })
}

func (l *sessionLog) Notes(after, through uint64, visit func(uint64, []byte) error) error {
	return l.read(after, through, true, func(r *segmentReader) error {
		if err := r.finish(); err != nil {
			return err
		}
		return visit(r.seq, r.Note())
	})
}

func (l *sessionLog) read(after, through uint64, skim bool, visit func(*segmentReader) error) error {
	for after < through {
		s, ok := l.segmentWith(after + 1)
		if !ok {
			return &store.DamageError{
				File: l.dir, Offset: -1, Cause: fmt.Sprintf("entry %d is missing or unreadable", after+1),
			}
		}
		if err := s.read(l.store.fs, after, min(through, s.last), skim, visit); err != nil {
			return err
		}
		after = s.last
	}
	return nil
}

// segmentWith returns a copy, since the appender may be changing the original.
func (l *sessionLog) segmentWith(seq uint64) (segment, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.segments {
		if s.first <= seq && seq <= s.last {
			return *s, true
		}
	}
	return segment{}, false
}

// Prune need not sync: whichever files a crash brings back are whole, and are pruned again.
func (l *sessionLog) Prune(floor uint64, keep []uint64) error {
	// A spare that was mostly unused would otherwise go round for ever.
	oversized := map[string]bool{}
	l.mu.Lock()
	for _, s := range l.segments {
		oversized[s.path] = s.size > 2*(s.end+headroom)
	}
	l.mu.Unlock()
	needed := store.NeededFor(keep, l.Snapshots())
	var errs []error
	for _, path := range l.forget(func(_ string, first, last uint64, isSnapshot bool) bool {
		if isSnapshot {
			return last < floor && !slices.ContainsFunc(needed, func(n store.Needed) bool { return n.Snapshot == last })
		}
		holdsRecords := func(n store.Needed) bool { return max(first, n.Snapshot+1) <= min(last, n.Entry) }
		if slices.ContainsFunc(needed, holdsRecords) {
			return false
		}
		return max(first, last) <= floor && last < l.last // An urgent record goes to the segment of the last entry.
	}) {
		if oversized[path] || !l.keepAsSpare(path) {
			errs = append(errs, l.store.fs.RemoveAll(path))
		}
	}
	return errors.Join(errs...)
}

// SetAside does not sync either: a file that a crash brings back is found by the next verification.
func (l *sessionLog) SetAside(damage []*store.DamageError, good uint64) (string, error) {
	base := l.Last()
	place := filepath.Join(l.store.data, "damaged",
		fmt.Sprintf("%s-%d-%s", filepath.Base(l.dir), base, time.Now().UTC().Format("20060102T150405Z")))
	if err := l.store.fs.MkdirAll(place); err != nil {
		return "", classify(err)
	}
	var errs []error
	for _, path := range l.forget(func(path string, first, last uint64, _ bool) bool {
		return last > good && first < base || slices.ContainsFunc(damage, func(d *store.DamageError) bool {
			return d.File == path
		})
	}) {
		errs = append(errs, l.store.fs.Rename(path, filepath.Join(place, filepath.Base(path))))
	}
	for _, d := range damage {
		if filepath.Dir(d.File) != l.dir || filepath.Ext(d.File) != objectExtension {
			continue
		}
		err := l.store.fs.Rename(d.File, filepath.Join(place, filepath.Base(d.File)))
		if !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return place, errors.Join(errs...)
}

// forget drops the files that match from the inventory, and returns their paths, oldest first.
func (l *sessionLog) forget(match func(path string, first, last uint64, isSnapshot bool) bool) []string {
	var paths []string
	take := func(path string, first, last uint64, isSnapshot bool) bool {
		if !match(path, first, last, isSnapshot) {
			return false
		}
		paths = append(paths, path)
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.snapshots = slices.DeleteFunc(l.snapshots, func(s snapshotFile) bool {
		return take(filepath.Join(l.dir, s.name()), s.seq, s.seq, true)
	})
	l.segments = slices.DeleteFunc(l.segments, func(s *segment) bool { return take(s.path, s.first, s.last, false) })
	slices.Sort(paths)
	return paths
}

func (l *sessionLog) addSnapshot(snapshot snapshotFile) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.snapshots = append(l.snapshots, snapshot)
	slices.SortFunc(l.snapshots, func(a, b snapshotFile) int { return cmp.Compare(a.seq, b.seq) })
	l.last = max(l.last, snapshot.seq)
}

func (l *sessionLog) Close() error {
	err := l.appender.close()
	l.DropSpares()
	if l.dir != l.home {
		return l.store.fs.RemoveAll(l.dir)
	}
	if summary, _ := readSummary(l.store.fs, l.dir); summary != nil { // Otherwise a listing looks for itself.
		l.store.closed.remember(l.name, summary)
	}
	return err
}
