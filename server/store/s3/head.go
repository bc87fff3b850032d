package s3

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/store"
)

// writeTries is how often a conditional write is made while reading cannot tell what became of it.
const writeTries = 3

// addBase ends the runs of records before a base.
func (h *head) addBase(base snapshot) {
	h.cut(base.Seq - 1)
	h.Snapshots = append(h.Snapshots, base)
}

// cut ends at an entry every run of records that would pass it.
func (h *head) cut(last uint64) {
	for i, s := range h.Snapshots {
		if s.Seq <= last && (s.Through == 0 || s.Through > last) {
			h.Snapshots[i].Through = last
		}
	}
}

// addSnapshot puts a snapshot in the run of records that reaches it.
func (h *head) addSnapshot(s snapshot) {
	i, exists := slices.BinarySearchFunc(h.Snapshots, s.Seq, func(s snapshot, seq uint64) int {
		return cmp.Compare(s.Seq, seq)
	})
	if exists {
		return
	}
	if i > 0 && h.Snapshots[i-1].Through != 0 {
		s.Through = max(h.Snapshots[i-1].Through, s.Seq)
	}
	h.Snapshots = slices.Insert(h.Snapshots, i, s)
}

// positionBefore stands in for the position of an entry that cannot be read.
func (h *head) positionBefore(seq uint64) (position int64) {
	for _, s := range h.Snapshots {
		if s.Seq <= seq {
			position = s.Position
		}
	}
	return position
}

// readHead returns the stored head, which for a name that was never used is that of a deleted session.
func (l *sessionLog) readHead() (h head, etag string, err error) {
	key := headsDir + l.name
	object, etag, err := l.bucket.get(key, 0)
	if errors.Is(err, errMissing) {
		return head{Floor: 1}, "", nil
	} else if err != nil {
		return head{Floor: 1}, "", err
	}
	defer bufpool.Put(object)
	h, ok := decodeHead(key, *object)
	if !ok {
		return head{Floor: 1}, etag, l.bucket.damage(key, "the session's head fails its checksum")
	}
	return h, etag, nil
}

// look returns the stored floor, and notes it if the log has been deposed.
func (l *sessionLog) look() (floor uint64, err error) {
	l.mu.Lock()
	known, floor := l.etag, l.head.Floor
	l.mu.Unlock()
	if etag, err := l.bucket.etag(headsDir + l.name); err != nil && !errors.Is(err, errMissing) {
		return 0, err
	} else if etag == known {
		return floor, nil
	}
	stored, _, err := l.readHead()
	if err == nil && stored.Owner != l.owner {
		_ = l.lose(store.ErrConflict) // Later calls report it.
	}
	return stored.Floor, err
}

// Confirm implements store.SharedLog.
func (l *sessionLog) Confirm() error {
	if err := l.usable(); err != nil || l.inspects {
		return err
	}
	_, err := l.look()
	return cmp.Or(l.usable(), err)
}

// change edits the head and stores it. An edit that could not be stored stays, and goes with the next.
func (l *sessionLog) change(edit func(*head)) error {
	l.storing.Lock()
	defer l.storing.Unlock()
	if err := l.usable(); err != nil {
		return err
	}
	l.mu.Lock()
	l.head.Last = l.last.Seq
	l.head.Revision++
	edit(&l.head)
	key, written := headsDir+l.name, l.head
	object, etag := encodeHead(key, &written), l.etag
	l.mu.Unlock()

	etag, err := l.replaceHead(object, etag, written.Revision)
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.etag, l.entered = etag, written.Last
	return nil
}

func (l *sessionLog) replaceHead(object []byte, replaces string, revision uint64) (etag string, err error) {
	for try := range writeTries {
		time.Sleep(pause(try))
		etag, err = l.bucket.put(headsDir+l.name, object, replaces)
		if err == nil {
			return etag, nil
		} else if errors.Is(err, errThrottled) && errors.Is(err, errUnsent) { // It has been waited for long enough.
			return "", err
		}
		switch stored, etag, readErr := l.readHead(); {
		case readErr != nil:
			return "", readErr
		case stored.Owner == l.owner && stored.Revision == revision:
			return etag, nil
		case stored.Owner == l.owner: // An earlier write, which was given up, has landed after all.
			replaces = etag
		case etag != replaces:
			return "", l.lose(store.ErrConflict)
		}
	}
	return "", storeError(err)
}

// storeError turns the bucket's own errors, which a caller has no more use for, into one of package store.
func storeError(err error) error {
	if errors.Is(err, errCondition) || errors.Is(err, errMissing) {
		return fmt.Errorf("%w: %w", store.ErrUnavailable, err)
	}
	return err
}
