package local

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/optstate/optstate/server/internal/vfs"
	"github.com/optstate/optstate/server/store"
)

const (
	// formatDir holds the sessions of formats 1 and 2.
	formatDir = "v1"
	// formatMark is an empty file. A release that knows only format 1 refuses a directory that has it.
	formatMark = "v2"
	tempPrefix = ".tmp-"
)

var (
	anyFormatDir = regexp.MustCompile(`^v[0-9]+$`)
	sessionDir   = regexp.MustCompile(`^(![a-z]|[a-z0-9])(![a-z]|[a-z0-9._-])*$`)
	capital      = regexp.MustCompile(`[A-Z]`)
	escaped      = regexp.MustCompile(`![a-z]`)
)

// ErrInUse is the error for a data directory whose lock is taken.
var ErrInUse = errors.New("in use by another optstate process")

// Store is a data directory, locked by this process.
type Store struct {
	fs       vfs.FS
	data     string
	sessions string
	lock     io.Closer
	closed   closedSummaries

	marking sync.Mutex
	marked  bool
}

// Open locks a data directory, which it creates if need be.
func Open(dir string) (*Store, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	return OpenOn(vfs.OS{}, dir)
}

// OpenOn is Open on another file system, such as the simulated one of the crash tests.
func OpenOn(files vfs.FS, dir string) (*Store, error) {
	if err := files.MkdirAll(dir); err != nil {
		return nil, err
	}
	lock, err := files.Lock(filepath.Join(dir, "lock"))
	if errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("the data directory %s is %w", dir, ErrInUse)
	} else if err != nil {
		return nil, err
	}
	s := &Store{fs: files, data: dir, sessions: filepath.Join(dir, formatDir), lock: lock}
	if err := s.prepare(); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return s, nil
}

func (s *Store) prepare() error {
	names, err := s.fs.List(s.data)
	if err != nil {
		return err
	}
	for _, name := range names {
		if name != formatDir && name != formatMark && anyFormatDir.MatchString(name) {
			return fmt.Errorf("%s is in a storage format that this optstate does not know; upgrade it",
				filepath.Join(s.data, name))
		}
	}
	s.marked = slices.Contains(names, formatMark)
	if !s.marked && !slices.Contains(names, formatDir) {
		if err := s.createMark(); err != nil {
			return err
		}
		s.marked = true
	}
	if err := s.fs.MkdirAll(s.sessions); err != nil {
		return err
	}
	// An earlier process may have died between changing a directory and syncing it.
	if err := s.syncUpwards(); err != nil {
		return err
	}
	_, err = listWithoutTemps(s.fs, s.sessions)
	return err
}

// syncUpwards syncs the sessions' directory and all above it. Those above the data directory may not be ours to
// open, in which case we did not change them either.
func (s *Store) syncUpwards() error {
	for dir := s.sessions; ; dir = filepath.Dir(dir) {
		if err := s.fs.SyncDir(dir); err != nil && !foreign(err) {
			return err
		}
		if dir == filepath.Dir(dir) {
			return nil
		}
	}
}

func (s *Store) createMark() error {
	file, err := s.fs.Create(filepath.Join(s.data, formatMark))
	if errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return file.Close()
}

// markFormat precedes every write, so that a directory of format 1 stays one for as long as it is only read.
func (s *Store) markFormat() error {
	s.marking.Lock()
	defer s.marking.Unlock()
	if s.marked {
		return nil
	}
	err := s.createMark()
	if err == nil {
		err = s.syncUpwards()
	}
	s.marked = err == nil
	return classify(err)
}

func foreign(err error) bool {
	return errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) || errors.Is(err, syscall.EINVAL)
}

// listWithoutTemps lists a directory, and removes what a crash left unfinished in it.
func listWithoutTemps(files vfs.FS, dir string) ([]string, error) {
	names, err := files.List(dir)
	return slices.DeleteFunc(names, func(name string) bool {
		if strings.HasPrefix(name, tempPrefix) {
			_ = files.RemoveAll(filepath.Join(dir, name)) // If this fails, the next listing tries again.
			return true
		}
		return false
	}), err
}

func tempPath(dir string) string { return filepath.Join(dir, tempPrefix+rand.Text()) }

// path writes a capital as "!" and its small letter, since file systems may not tell the two apart.
func (s *Store) path(name string) (string, error) {
	dir := capital.ReplaceAllStringFunc(name, func(letter string) string { return "!" + strings.ToLower(letter) })
	if !sessionDir.MatchString(dir) {
		return "", fmt.Errorf("%q cannot name a directory", name)
	}
	return filepath.Join(s.sessions, dir), nil
}

// Create implements store.Store.
func (s *Store) Create(name string) (store.Log, error) {
	home, err := s.path(name)
	if err != nil {
		return nil, err
	}
	l := &sessionLog{store: s, name: name, dir: tempPath(s.sessions), home: home}
	return l, classify(s.fs.MkdirAll(l.dir))
}

// Open implements store.Store.
func (s *Store) Open(name string) (store.Log, error) {
	dir, err := s.path(name)
	if err != nil {
		return nil, err
	}
	s.closed.forget(name)
	names, err := s.listSession(dir)
	if err != nil {
		return nil, notFound(err)
	}
	for _, changed := range []string{dir, s.sessions} {
		if err := s.fs.SyncDir(changed); err != nil {
			return nil, classify(err)
		}
	}
	l := &sessionLog{store: s, name: name, dir: dir, home: dir, isBackup: slices.Contains(names, backupFile)}
	return l, l.survey(names)
}

// Names implements store.Store.
func (s *Store) Names() ([]string, error) {
	dirs, err := s.fs.List(s.sessions)
	names := slices.DeleteFunc(dirs, func(dir string) bool { return strings.HasPrefix(dir, ".") })
	for i, dir := range names {
		if strings.Contains(dir, "!") {
			names[i] = escaped.ReplaceAllStringFunc(dir, func(letter string) string {
				return strings.ToUpper(letter[1:])
			})
		} else if strings.ToLower(dir) != dir {
			names[i] = "" // We made no such directory, and could not open it under that name.
		}
	}
	names = slices.DeleteFunc(names, func(name string) bool { return name == "" })
	slices.Sort(names)
	return names, err
}

// Delete implements store.Store.
func (s *Store) Delete(name string) error {
	dir, err := s.path(name)
	if err != nil {
		return err
	}
	s.closed.forget(name)
	trash := tempPath(s.sessions)
	renameErr := notFound(s.fs.Rename(dir, trash))
	// Also when the session is gone already: this may be the retry of a delete whose sync failed.
	if err := s.fs.SyncDir(s.sessions); err != nil {
		return unknown(err)
	}
	if renameErr == nil {
		_ = s.fs.RemoveAll(trash) // If this fails, the next start tries again.
	}
	return renameErr
}

// Close releases the directory.
func (s *Store) Close() error { return s.lock.Close() }

func notFound(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return store.ErrNotFound
	}
	return classify(err)
}

func classify(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return fmt.Errorf("%w: %w", store.ErrFull, err)
	}
	return err
}

func unknown(err error) error { return fmt.Errorf("%w: %w", store.ErrUnknown, classify(err)) }
