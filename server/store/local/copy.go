package local

import (
	"errors"
	"io"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/optstate/optstate/server/store"
)

// A copy is written into a temporary directory. A new session's is then renamed, like any other. One that replaces a
// backup has only the new files. They move in beside the old ones under hidden names, and a list of all the files that
// are to stay commits them. Whoever finds that list reveals the new files, and removes those that it does not name. So
// no file system needs to have links.
const (
	backupFile   = "backup"
	contentsFile = "contents"
	newPrefix    = ".new-"
)

var _ store.CopyStore = (*Store)(nil)

// Inspect implements store.CopyStore.
func (s *Store) Inspect(name string) (store.Log, uint64, error) {
	log, err := s.Open(name)
	if err != nil {
		return nil, 0, err
	}
	l := log.(*sessionLog)
	if !l.isBackup {
		return l, 0, nil
	}
	text, err := s.readText(filepath.Join(l.dir, backupFile))
	through, _ := strconv.ParseUint(text, 10, 64)
	if through == 0 { // The number only saves copying, so a damaged one is no harm.
		through = max(l.Last(), 1)
	}
	return l, through, err
}

// endBackup makes a backup that is being stepped an ordinary session, which no later backup will replace.
func (l *sessionLog) endBackup() error {
	if !l.isBackup {
		return nil
	}
	err := l.store.fs.RemoveAll(filepath.Join(l.dir, backupFile))
	if err == nil {
		err = l.syncRemovals()
	}
	l.isBackup = err != nil
	return classify(err)
}

type sessionCopy struct {
	plan store.CopyPlan
	// staged is at home in the temporary directory.
	staged *sessionLog
	// previous is the backup that the copy replaces, if any.
	previous *sessionLog
	home     string
	ended    bool
}

// BeginCopy implements store.CopyStore.
func (s *Store) BeginCopy(name string, plan store.CopyPlan) (store.Copy, error) {
	home, err := s.path(name)
	if err != nil {
		return nil, err
	}
	dir := tempPath(s.sessions)
	c := &sessionCopy{plan: plan, home: home,
		staged: &sessionLog{store: s, name: name, dir: dir, home: dir, isStaged: true}}
	if plan.Backup {
		log, err := s.Open(name)
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return nil, err
		}
		c.previous, _ = log.(*sessionLog)
	}
	if c.previous != nil && !c.previous.isBackup {
		return nil, store.ErrExists
	}
	return c, classify(s.fs.MkdirAll(dir))
}

func (c *sessionCopy) Objects() store.Objects { return c.staged.Objects() }

func (c *sessionCopy) Snapshot(seq, step uint64, write func(io.Writer) error) error {
	return c.staged.Snapshot(seq, step, write)
}

func (c *sessionCopy) Append(seq uint64) (store.RecordWriter, error) {
	_, followsSnapshot := slices.BinarySearchFunc(c.plan.Snapshots, seq-1, store.Snapshot.CompareSeq)
	if followsSnapshot || c.staged.appender.segment == nil {
		if err := c.startSegment(seq, nil); err != nil {
			return nil, err
		}
	}
	return c.staged.Append(true)
}

// startSegment makes the records so far durable, and begins a file for those from an entry on.
func (c *sessionCopy) startSegment(first uint64, summary []byte) error {
	l := c.staged
	if err := l.appender.close(); err != nil {
		return classify(err)
	}
	l.appender.mu.Lock()
	defer l.appender.mu.Unlock()
	l.last = first - 1
	return classify(l.startSegment(summary))
}

func (c *sessionCopy) Staged() (store.Log, error) { return c.staged, nil }

func (c *sessionCopy) Commit(summary []byte) error {
	defer c.Abort()
	l := c.staged
	if err := c.startSegment(c.plan.Last()+1, summary); err != nil {
		return err
	}
	if c.plan.Backup {
		if err := l.writeText(backupFile, strconv.FormatUint(c.plan.Last(), 10)); err != nil {
			return err
		}
	}
	if c.previous == nil {
		l.home = c.home
		return l.moveHome()
	}
	return c.replacePrevious()
}

func (c *sessionCopy) replacePrevious() error {
	s := c.staged.store
	written, err := s.fs.List(c.staged.dir)
	for _, name := range written {
		if err == nil {
			err = s.fs.Rename(filepath.Join(c.staged.dir, name), filepath.Join(c.home, newPrefix+name))
		}
	}
	if err == nil {
		err = c.previous.syncRemovals()
	}
	if err != nil {
		return classify(err)
	}
	s.closed.forget(c.staged.name)
	contents := slices.Concat(written, c.takenOver(), []string{contentsFile})
	err = c.previous.writeText(contentsFile, strings.Join(contents, "\n"))
	if err == nil {
		err = s.finishReplacing(c.home)
	}
	if err != nil {
		return unknown(err)
	}
	return nil
}

// takenOver returns the files of the previous backup that the copy needs.
func (c *sessionCopy) takenOver() []string {
	var names []string
	for _, object := range c.plan.Objects {
		names = append(names, object+objectExtension)
	}
	if !c.plan.Extends {
		return names
	}
	for _, file := range c.previous.snapshots {
		_, planned := slices.BinarySearchFunc(c.plan.Snapshots, file.seq, store.Snapshot.CompareSeq)
		written := slices.ContainsFunc(c.staged.snapshots, func(s snapshotFile) bool { return s.seq == file.seq })
		if planned && !written {
			names = append(names, file.name())
		}
	}
	for _, file := range c.previous.segments {
		overlaps := func(s store.Snapshot) bool { return max(file.first, s.Seq+1) <= min(file.last, s.Through) }
		if slices.ContainsFunc(c.plan.Snapshots, overlaps) {
			names = append(names, segmentName(file.first))
		}
	}
	return names
}

func (c *sessionCopy) Abort() {
	l := c.staged
	if !c.ended && l.dir != c.home {
		_ = l.appender.close()          // Its records no longer matter.
		_ = l.store.fs.RemoveAll(l.dir) // If this fails, the next start tries again.
	}
	c.ended = true
}

// listSession lists a session's files, having finished or undone a backup that was broken off.
func (s *Store) listSession(dir string) ([]string, error) {
	names, err := listWithoutTemps(s.fs, dir)
	if err != nil {
		return nil, err
	}
	if slices.Contains(names, contentsFile) {
		if err := s.finishReplacing(dir); err != nil {
			return nil, err
		}
		return s.fs.List(dir)
	}
	for _, name := range names {
		if strings.HasPrefix(name, newPrefix) {
			err = errors.Join(err, s.fs.RemoveAll(filepath.Join(dir, name)))
		}
	}
	return names, err
}

// finishReplacing may be repeated after a crash at any point.
func (s *Store) finishReplacing(dir string) error {
	list, syncDir := filepath.Join(dir, contentsFile), (&sessionLog{store: s, dir: dir}).syncRemovals
	text, err := s.readText(list)
	if err != nil {
		return err
	} else if !strings.HasSuffix(text, "\n"+contentsFile) { // Or files would be removed that it was to name.
		return &store.DamageError{File: list, Offset: -1, Cause: "the list is cut short"}
	}
	listed := map[string]bool{}
	for name := range strings.SplitSeq(text, "\n") {
		listed[name] = true
	}
	if err := syncDir(); err != nil { // The list may not be durable yet.
		return err
	}
	present, err := s.fs.List(dir)
	for _, name := range present {
		revealed := strings.TrimPrefix(name, newPrefix)
		switch {
		case err != nil:
		case !listed[revealed]:
			err = s.fs.RemoveAll(filepath.Join(dir, name))
		case revealed != name:
			err = s.fs.Rename(filepath.Join(dir, name), filepath.Join(dir, revealed))
		}
	}
	if err := errors.Join(err, syncDir()); err != nil {
		return err
	}
	// A list that came back after a crash would remove what has been added since.
	return errors.Join(s.fs.RemoveAll(list), syncDir())
}

func (l *sessionLog) writeText(name, text string) error {
	temp, _, err := l.writeTemp(name, func(w io.Writer) error {
		_, err := io.WriteString(w, text)
		return err
	})
	if err != nil {
		return err
	}
	return classify(l.publish(temp, name))
}

func (s *Store) readText(path string) (string, error) {
	blocks, err := openBlockReader(s.fs, path, smallBuffer)
	if err != nil {
		return "", err
	}
	defer blocks.close()
	text, err := io.ReadAll(blocks)
	return string(text), err
}
