package s3

import (
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/optstate/optstate/server/store"
)

const (
	// takeoverTries allows for an old owner, which can commit one more entry and change the head a few times.
	takeoverTries = 8
	// firstPage is how many entries must be listed newest first for the listing to be taken as sorted.
	firstPage = 16
)

// Store is a prefix of a bucket. Its logs are store.SharedLogs.
type Store struct {
	bucket    *bucket
	versioned bool
}

var _ store.SharedStore = (*Store)(nil)

// Location returns the store's URL, in one spelling for all that mean it.
func (s *Store) Location() string { return s.bucket.url("") }

// Warning returns what an operator should hear about the bucket at start-up, or nothing.
func (s *Store) Warning() string {
	if !s.versioned {
		return ""
	}
	return "the bucket " + s.bucket.name + " keeps old versions, so pruning and deleting sessions frees nothing; " +
		"suspend its versioning, or add a lifecycle rule that expires noncurrent versions and delete markers"
}

func (s *Store) newLog(name string) (*sessionLog, error) {
	if name == "" || name[0] == '.' || strings.Contains(name, "/") {
		return nil, fmt.Errorf("%q cannot name an object", name)
	}
	return &sessionLog{bucket: s.bucket, name: name, owner: rand.Text()}, nil
}

// newestEntry returns the highest number in the log's directory, or 0. Most stores list it first, and then the
// rest is not read. Amazon's directory buckets list in no order.
func (l *sessionLog) newestEntry() (newest uint64, err error) {
	descending := 0
	var previous uint64
	for found, err := range l.bucket.list(logDir(l.name), "", firstPage) {
		if err != nil {
			return 0, err
		}
		seq := seqOf(found.name)
		if seq == 0 {
			continue
		}
		newest = max(newest, seq)
		if descending >= 0 && (previous == 0 || seq < previous) {
			descending++
		} else {
			descending = -1
		}
		previous = seq
		if descending == firstPage {
			isNewest, err := l.listsFirst(newest)
			if isNewest || err != nil {
				return newest, err
			}
		}
	}
	return newest, nil
}

// listsFirst confirms that an entry was listed first because it was the newest.
func (l *sessionLog) listsFirst(seq uint64) (bool, error) {
	_, err := l.bucket.etag(l.entryKey(seq + 1))
	if errors.Is(err, errMissing) {
		return true, nil
	} else if err != nil {
		return false, err
	}
	for found, err := range l.bucket.list(logDir(l.name), "", 1) { // The owner may have committed meanwhile.
		return seqOf(found.name) > seq, err
	}
	return false, nil
}

// survey reads a session's head and its last entry, and changes nothing. With force, a damaged head counts as
// an empty one.
func (s *Store) survey(name string, force bool) (*sessionLog, error) {
	l, err := s.newLog(name)
	if err != nil {
		return nil, err
	}
	l.head, l.etag, err = l.readHead()
	if err != nil && (!force || !isDamage(err)) {
		return nil, err
	}
	last, err := l.newestEntry()
	if err != nil {
		return nil, err
	}
	if last < l.head.Last || l.head.Backup {
		last = l.head.Last
	}
	if last < l.head.Floor {
		l.last = &entry{blob: blob{Seq: l.head.Floor - 1}, Deletion: true}
		return l, nil
	}
	// A session with a damaged end must still open, to be recovered. Replay will find the damage again.
	l.last, err = l.describe(last)
	if isDamage(err) || errors.Is(err, errMissing) {
		l.last = &entry{blob: blob{Seq: last}, Position: l.head.positionBefore(last)}
	} else if err != nil {
		return nil, err
	}
	if l.last.Base != nil && last > l.head.Last {
		l.head.addBase(*l.last.Base)
	}
	return l, nil
}

func isDamage(err error) bool {
	_, ok := errors.AsType[*store.DamageError](err)
	return ok
}

// Create implements store.Store.
func (s *Store) Create(name string) (store.Log, error) {
	l, err := s.survey(name, false)
	if err == nil && l.last.Deletion {
		err = l.bury()
	}
	if err != nil {
		return nil, err
	}
	if !l.last.Deletion {
		l.lost, l.head.Snapshots = store.ErrExists, nil
	}
	return l, nil
}

// Open implements store.Store.
func (s *Store) Open(name string) (store.Log, error) {
	l, err := s.takeOver(name, false)
	if err != nil {
		return nil, err
	}
	return l.inOwnNumbers(), nil
}

func (s *Store) takeOver(name string, force bool) (l *sessionLog, err error) {
	for range takeoverTries {
		l, err = s.survey(name, force)
		if err != nil {
			return nil, err
		}
		if l.last.Deletion {
			_ = l.bury() // If this fails, whoever comes next tries again.
			return nil, store.ErrNotFound
		}
		err = l.change(func(h *head) { h.claim(l.owner) })
		if err == nil && l.head.Backup {
			err = l.endBackup()
		}
		if err == nil {
			err = l.commit(&entry{
				blob: l.newBlob(), Position: l.last.Position + leastRecordBytes, Summary: l.last.Summary,
			}, nil)
		}
		if errors.Is(err, store.ErrUnknown) { // A takeover changes nothing that a client could be in doubt of.
			return nil, fmt.Errorf("%w: taking the session over: %s", store.ErrUnavailable, err.Error())
		} else if !errors.Is(err, store.ErrConflict) {
			break
		}
	}
	return l, err
}

// Names implements store.Store.
func (s *Store) Names() ([]string, error) {
	var names []string
	for found, err := range s.bucket.list(headsDir, "", maxKeys) {
		if err != nil {
			return nil, err
		} else if found.size > maxTombstoneBytes {
			names = append(names, found.name)
		}
	}
	slices.Sort(names)
	return names, nil
}

// Summary implements store.Store.
func (s *Store) Summary(name string) ([]byte, error) {
	l, err := s.survey(name, false)
	if err != nil {
		return nil, err
	} else if l.last.Deletion {
		return nil, store.ErrNotFound
	}
	return l.last.Summary, nil
}

// Delete implements store.Store.
func (s *Store) Delete(name string) error {
	l, err := s.takeOver(name, true)
	if err != nil {
		return err
	}
	return l.Delete()
}

// Close implements store.Store.
func (s *Store) Close() error { return nil }
