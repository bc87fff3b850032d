package s3

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"github.com/optstate/optstate/server/store"
)

// takeoverTries allows for an old owner, which can commit one more entry and change the head a few times.
const takeoverTries = 8

// Store is a prefix of a bucket. Its logs are store.SharedLogs.
type Store struct{ bucket *bucket }

// Location returns the store's URL, in one spelling for all that mean it.
func (s *Store) Location() string { return s.bucket.url("") }

// survey reads a session's head and its last entry, and changes nothing. With force, a damaged head counts as
// an empty one.
func (s *Store) survey(name string, force bool) (*sessionLog, error) {
	if name == "" || name[0] == '.' || strings.Contains(name, "/") {
		return nil, fmt.Errorf("%q cannot name an object", name)
	}
	l := &sessionLog{bucket: s.bucket, name: name, owner: rand.Text()}
	var err error
	if l.head, l.etag, err = l.readHead(); err != nil && (!force || !isDamage(err)) {
		return nil, err
	}
	last := l.head.Last
	for found, err := range s.bucket.list(logDir(name), "", 1) {
		if err != nil {
			return nil, err
		} else if seq := seqOf(found.name); seq > 0 {
			last = max(last, seq)
			break
		}
	}
	if last < l.head.Floor {
		l.last = &entry{blob: blob{Seq: l.head.Floor - 1}, Deletion: true}
		return l, nil
	}
	// A session with a damaged end must still open, to be recovered. Replay will find the damage again.
	if l.last, err = l.describe(last); isDamage(err) || errors.Is(err, errMissing) {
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
	return l, nil
}

func (s *Store) takeOver(name string, force bool) (l *sessionLog, err error) {
	for range takeoverTries {
		if l, err = s.survey(name, force); err != nil {
			return nil, err
		}
		if l.last.Deletion {
			_ = l.bury() // If this fails, whoever comes next tries again.
			return nil, store.ErrNotFound
		}
		if err = l.change(func(h *head) { h.Owner = l.owner }); err == nil {
			err = l.commit(&entry{blob: l.newBlob(), Position: l.last.Position + leastRecordBytes, Summary: l.last.Summary}, nil)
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
