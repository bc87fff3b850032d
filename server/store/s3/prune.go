package s3

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/optstate/optstate/server/store"
)

func (l *sessionLog) DropSpares() {}

func (l *sessionLog) Prune(floor uint64, keep []uint64) error {
	for _, needed := range store.NeededFor(keep, l.Snapshots()) {
		if needed.Snapshot < needed.Entry { // No record stays below the floor.
			floor = min(floor, needed.Snapshot)
		}
	}
	var kept []snapshot
	if err := l.change(func(h *head) {
		h.Floor = max(h.Floor, min(floor, h.Last))
		h.Snapshots = slices.DeleteFunc(h.Snapshots, func(s snapshot) bool {
			return s.Seq < floor && !slices.Contains(keep, s.Seq)
		})
		for i, s := range h.Snapshots {
			if s.Seq < h.Floor {
				h.Snapshots[i].Through = s.Seq
			}
		}
		floor, kept = h.Floor, slices.Clone(h.Snapshots)
	}); err != nil {
		return err
	}
	return l.sweep(floor, kept)
}

// sweep deletes the objects below a stored floor, but for the snapshots that were stored with it. No later head
// can refer to any of them, so it does no harm however late it runs.
func (l *sessionLog) sweep(floor uint64, kept []snapshot) error {
	kept = slices.DeleteFunc(kept, func(s snapshot) bool { return s.Seq >= floor })
	for _, dir := range []string{partsDir(l.name), logDir(l.name)} {
		var keys []string
		for found, err := range l.bucket.list(dir, order(floor-1), maxKeys) {
			if err != nil {
				return err
			}
			isKept := slices.ContainsFunc(kept, func(s snapshot) bool {
				return strings.HasPrefix(found.name, s.stem())
			})
			if seq := seqOf(found.name); seq > 0 && seq < floor && !isKept {
				keys = append(keys, dir+found.name)
			}
		}
		if err := l.bucket.remove(keys); err != nil {
			return err
		}
	}
	return nil
}

// Delete implements store.SharedLog.
func (l *sessionLog) Delete() error {
	if err := l.commit(&entry{blob: l.newBlob(), Deletion: true}, nil); err != nil {
		return err
	}
	_ = l.bury() // If this fails, the next to open or create the name tries again.
	_ = l.lose(store.ErrConflict)
	return nil
}

// bury finishes the deletion that is the last entry, unless that has been done.
func (l *sessionLog) bury() error {
	l.storing.Lock()
	defer l.storing.Unlock()
	l.mu.Lock()
	tombstone, buried, replaces := head{Floor: l.last.Seq + 1}, l.head.Floor > l.last.Seq, l.etag
	l.mu.Unlock()
	if buried {
		return nil
	}
	key := headsDir + l.name
	etag, err := l.bucket.put(key, encodeHead(key, &tombstone), replaces)
	if err != nil {
		var stored head
		stored, etag, _ = l.readHead()
		if stored.Floor != tombstone.Floor || stored.Owner != "" {
			return storeError(err)
		}
	}
	l.mu.Lock()
	l.head, l.etag = tombstone, etag
	l.mu.Unlock()
	return errors.Join(l.sweep(tombstone.Floor, nil), l.sweepObjects(tombstone.Floor))
}

// SetAside copies, and leaves the originals to pruning: only the floor keeps a deposed owner out of an emptied
// place.
func (l *sessionLog) SetAside(damage []*store.DamageError, good uint64) (string, error) {
	base := l.Last()
	place := fmt.Sprintf("damaged/%s-%d-%s/", l.name, base, time.Now().UTC().Format("20060102T150405Z"))
	var damaged []string
	for _, d := range damage {
		key := strings.TrimPrefix(d.File, l.bucket.url(""))
		if !strings.HasPrefix(key, objectsDir(l.name)) {
			damaged = append(damaged, path.Base(d.File))
			continue
		}
		err := l.bucket.copy(key, place+path.Base(key))
		if err == nil {
			err = l.bucket.remove([]string{key})
		}
		if err != nil && !errors.Is(err, errMissing) {
			return "", err
		}
	}
	isNeedless := func(seq uint64) bool { return seq > good && seq < base }
	for _, dir := range []string{partsDir(l.name), logDir(l.name)} {
		for found, err := range l.bucket.list(dir, "", maxKeys) {
			if err != nil {
				return "", err
			}
			seq := seqOf(found.name)
			sameEntry := func(name string) bool { return seqOf(name) == seq }
			if isNeedless(seq) || seq > 0 && slices.ContainsFunc(damaged, sameEntry) {
				if err := l.bucket.copy(dir+found.name, place+found.name); err != nil && !errors.Is(err, errMissing) {
					return "", err
				}
			}
		}
	}
	return l.bucket.url(place), l.change(func(h *head) {
		for _, name := range damaged {
			count := len(h.Snapshots)
			h.Snapshots = slices.DeleteFunc(h.Snapshots, func(s snapshot) bool {
				return strings.HasPrefix(name, s.stem())
			})
			if seq := seqOf(name); seq > 0 && len(h.Snapshots) == count {
				h.cut(seq - 1)
			}
		}
		h.Snapshots = slices.DeleteFunc(h.Snapshots, func(s snapshot) bool { return isNeedless(s.Seq) })
		h.cut(min(good, base-1))
	})
}
